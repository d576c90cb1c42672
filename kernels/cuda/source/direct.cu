// A thread to an output, with 64-bit indices throughout: any convolution at all, and pooling.
#include <epilogue.cuh>

struct Axis {
  Long size, input_stride, outputs, taps, stride, dilation, padding;
};

// The weights are dense (filter, channel, row, column). Strides are in elements.
struct Convolution {
  const void *input, *weights;
  void* result;
  Long elements, image_stride, channel_stride;
  Long filters, group_filters, group_channels;
  Axis down, across;
  int planar;
};

template <class T> struct Direct : Elementwise {
  // Sums of this many terms are gathered in double, so that the error does not grow with the depth.
  static constexpr int kRun = 256;

  static DEVICE void run(const Convolution& p, const Epilogue& epilogue) {
    each(p.elements, [&](const Long index) {
      Long image = index, filter = p.planar ? 0 : peel(image, p.filters);
      const Long left = peel(image, p.across.outputs) * p.across.stride - p.across.padding;
      const Long top = peel(image, p.down.outputs) * p.down.stride - p.down.padding;
      if (p.planar) filter = peel(image, p.filters);
      const T* plane = static_cast<const T*>(p.input) + image * p.image_stride +
                       filter / p.group_filters * p.group_channels * p.channel_stride;
      const T* weight = static_cast<const T*>(p.weights) +
                        filter * p.group_channels * p.down.taps * p.across.taps;
      double total = epilogue.bias_of<T>(filter);
      Sum<T> sum = 0;
      int terms = 0;
      for (Long channel = 0; channel < p.group_channels; ++channel, plane += p.channel_stride) {
        for (Long r = 0, y = top; r < p.down.taps; ++r, y += p.down.dilation) {
#pragma unroll 1
          for (Long s = 0, x = left; s < p.across.taps; ++s, x += p.across.dilation, ++weight) {
            if (y < 0 || y >= p.down.size || x < 0 || x >= p.across.size) continue;
            const T* const pixel = plane + y * p.down.input_stride + x * p.across.input_stride;
            sum += widen(load(pixel)) * widen(load(weight));
            if (++terms == kRun) total += sum, sum = 0, terms = 0;
          }
        }
      }
      epilogue.emit(static_cast<T*>(p.result), index, Vector<Sum<T>, 1>{Sum<T>(total + sum)});
    });
  }
};

// Dense (outer, height, width, inner), where the channels are part of `outer` or are `inner`.
struct Planes {
  const void* input;
  void* result;
  Long elements, height, width, inner;
};

template <class T> struct MaxPool : Elementwise {
  static DEVICE void run(const Planes& p) {
    each(p.elements, [&](const Long index) {
      Long outer = index;
      const Long inner = peel(outer, p.inner);
      const Long x = 2 * peel(outer, p.width / 2), y = 2 * peel(outer, p.height / 2);
      const T* const corner =
          static_cast<const T*>(p.input) + ((outer * p.height + y) * p.width + x) * p.inner + inner;
      const auto row = [&](const T* at) {
        return larger(widen(load(at)), widen(load(at + p.inner)));
      };
      const Sum<T> largest = larger(row(corner), row(corner + p.width * p.inner));
      store(static_cast<T*>(p.result) + index, narrow<T>(largest));
    });
  }
};
