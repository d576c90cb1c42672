// Convolutions in which every filter reads one channel. They are bound by memory.
#include <epilogue.cuh>
#include <image.cuh>

// The weights are (row, column, filter). A "window" of the input is a strip of them.
struct Strips {
  const void* weights;
  Word threads;
  Divisor vectors, multiplier;
};

// A thread takes Strip outputs down a column, for Width channels, and loads each input that they
// share once. Lanes follow the contiguous axis. A Width above 1 needs one filter to a channel.
template <class T, bool Planar, int Width, int Taps, int Stride, int Dilation, int Strip>
struct Depthwise : Elementwise {
  using Sums = Vector<Sum<T>, Width>;
  static constexpr int kRows = (Strip - 1) * Stride + (Taps - 1) * Dilation + 1;

  static DEVICE void run(const Windows& from, const Strips& p, const Images& to,
                         const Epilogue& epilogue) {
    each(p.threads, [&](Long index) {
      Word image = index;
      int filter = Planar ? 0 : p.vectors.peel(image) * Width;
      const int x = from.across.peel(image), y = from.down.peel(image) * Strip;
      if constexpr (Planar) filter = p.vectors.peel(image);
      const T* const plane = static_cast<const T*>(from.data) + image * from.image_stride +
                             from.offset(p.multiplier.quotient(filter), 0, 0);

      Sums sums[Strip];
#pragma unroll
      for (int e = 0; e < Width; ++e) sums[0].at[e] = epilogue.bias_of<T>(filter + e);
#pragma unroll
      for (int i = 1; i < Strip; ++i) sums[i] = sums[0];
#pragma unroll 1
      for (Word tap = 0; tap < from.filter_width.value; ++tap) {
        const T* const weights = static_cast<const T*>(p.weights) + tap * to.channels + filter;
        add_column(sums, from, plane, y * Stride - from.pad_top,
                   x * from.stride_w - from.pad_left + tap * from.dilation_w, weights,
                   from.filter_width.value * to.channels);
      }
#pragma unroll
      for (int i = 0; i < Strip; ++i) {
        if (y + i >= to.height) continue;
        epilogue.emit(static_cast<T*>(to.data), to.offset(image, filter, y + i, x), sums[i]);
      }
    });
  }

 private:
  static DEVICE void add_column(Sums (&sums)[Strip], const Windows& from, const T* plane, Word top,
                                Word x, const T* weights, Word weight_stride) {
    Sums taps[Taps];
#pragma unroll
    for (int r = 0; r < Taps; ++r) taps[r] = load_widened<Width>(weights + r * weight_stride);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Word y = top + row;
      const Sums in = from.holds(y, x) ? load_widened<Width>(plane + from.offset(0, y, x)) : Sums{};
#pragma unroll
      for (int i = 0; i < Strip; ++i) {
        const int reach = row - i * Stride;
        if (reach < 0 || reach % Dilation || reach / Dilation >= Taps) continue;
#pragma unroll
        for (int e = 0; e < Width; ++e) sums[i].at[e] += in.at[e] * taps[reach / Dilation].at[e];
      }
    }
  }
};
