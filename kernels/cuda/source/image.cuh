// A convolution's input seen as a matrix of windows, and its result seen as images.
//
// Offsets within an image, and the number of windows, are below 2^31. Strides are in elements.
#pragma once
#include <tile.cuh>

struct Corner {
  Word image;
  int top, left;  // Negative inside the padding.
};

// Windows are numbered by image, row and column. The depth of one runs through the filter's rows,
// its columns, and then `tap_channels`, of which those from `channels` on are zeros.
struct Windows {
  const void* data;
  Long group_stride, image_stride;
  int channel_stride, row_stride, column_stride;
  int channels, height, width;
  int stride_h, stride_w, pad_top, pad_left, dilation_h, dilation_w;
  Divisor down, across, filter_width, tap_channels;
  Word count;

  // Windows past the end repeat the last. What is computed from them is never stored.
  DEVICE Corner corner(Word window) const {
    window = least(window, count - 1);
    const int column = across.peel(window), row = down.peel(window);
    return {window, row * stride_h - pad_top, column * stride_w - pad_left};
  }

  DEVICE bool holds(Word y, Word x) const { return y < Word(height) && x < Word(width); }

  DEVICE Word offset(Word channel, Word y, Word x) const {
    return channel * channel_stride + y * row_stride + x * column_stride;
  }
};

// A Source whose chunks each lie within one tap: `tap_channels` is a multiple of the chunk.
// Planar images have their pixels, and not their channels, side by side.
template <class T, bool Planar, bool Aligned> struct WindowSource {
  static constexpr bool kDepthMajor = true, kAligned = Aligned, kAcrossLines = Planar;
  const Windows& p;

  struct Outer {
    const T* image;
    int top, left;
  };

  DEVICE Outer outer(unsigned group, unsigned index) const {
    const Corner corner = p.corner(index);
    const Long offset = group * p.group_stride + corner.image * p.image_stride;
    return {static_cast<const T*>(p.data) + offset, corner.top, corner.left};
  }

  DEVICE Run<T> run(const Outer& outer, unsigned depth, unsigned end) const {
    Word row = depth;
    const Word channel = p.tap_channels.peel(row), column = p.filter_width.peel(row);
    const Word y = outer.top + row * p.dilation_h, x = outer.left + column * p.dilation_w;
    const bool inside = depth < end && p.holds(y, x);
    return {outer.image + (inside ? p.offset(channel, y, x) : 0),
            inside ? p.channels - int(channel) : 0, Planar ? p.channel_stride : 1};
  }

  DEVICE Chunk<T> gather(const Outer& outer, unsigned depth, unsigned end) const {
    return run(outer, depth, end).gather();
  }
};

// A Source with no zeros between taps, so a chunk may span several. For few channels, most of a
// WindowSource's depth would be zeros.
template <class T, bool Planar> struct DenseWindowSource : WindowSource<T, Planar, false> {
  using Outer = typename WindowSource<T, Planar, false>::Outer;

  DEVICE Chunk<T> gather(const Outer& outer, unsigned depth, unsigned end) const {
    const Windows& p = this->p;
    Word row = depth;
    Word channel = p.tap_channels.peel(row), column = p.filter_width.peel(row);
    Chunk<T> chunk;
#pragma unroll
    for (int e = 0; e < kChunk<T>; ++e) {
      const Word y = outer.top + row * p.dilation_h, x = outer.left + column * p.dilation_w;
      const bool inside = depth + e < end && p.holds(y, x);
      chunk.at[e] = inside ? load(outer.image + p.offset(channel, y, x)) : T{};
      if (++channel == p.tap_channels.value) channel = 0, ++column;
      if (column == p.filter_width.value) column = 0, ++row;
    }
    return chunk;
  }
};

// `height` and `width` are those before any pooling.
struct Images {
  void* data;
  Long image_stride;
  int channel_stride, row_stride, column_stride;
  int count, channels, height, width;
  int aligned;  // Whether the kernel's vectors are whole and aligned, in the residual too.

  DEVICE Long offset(Word image, int channel, int y, int x) const {
    return image * image_stride + (channel * channel_stride + y * row_stride + x * column_stride);
  }
};
