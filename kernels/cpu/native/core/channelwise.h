// The frame of the convolutions in which a vector of input channels gives the same vector of output
// channels. Each row of the result is cut into runs of pixels, whose sums stay in registers.
#pragma once

#include "core/conv.h"

namespace kp::KP_ISA {

template <class T>
struct Run {
  const T* x;
  Index corner;  // From x to the first filter row that meets the image; it may be left of the image.
  Index left;    // That column.
  Range filter_rows;
  T* y;
  const T* residual;
  Index outputs;
};

template <class T>
class Finish {
 public:
  KP_INLINE explicit Finish(const ConvSetup<T>& g) : biases_(g.biases), clamp_(g.activation) {}

  template <int Width>
  KP_INLINE void write(const Vec<T> (&sums)[Width], const Run<T>& run, Index channel, Index step,
                       Part<T> part) const {
    const Vec<T> bias = biases_ ? part.load(biases_ + channel) : Vec<T>{};
    KP_UNROLL for (int i = 0; i < Width; ++i, channel += step) {
      if (i >= run.outputs) break;
      const Vec<T> value = sums[i] + bias;
      part.store(run.y + channel, clamp_(run.residual ? value + part.load(run.residual + channel) : value));
    }
  }

 private:
  const T* biases_;
  Clamp<T> clamp_;
};

template <class T>
class Channelwise : public Conv<T> {
  static constexpr int L = kLanes<T>;

 public:
  Index workspace() const final { return 0; }

  void run(Index images, const T* x, const T* residual, T* y, std::byte*) const final {
    parallel(g.threads, [&](int thread) {
      const Range mine = share({0, images * g.out_h}, g.threads, thread);
      for (Index row = mine.begin; row < mine.end; ++row) {
        const Index at = row * g.out_w * g.k;
        convolve_row(x + row / g.out_h * g.h * g.w * g.c, row % g.out_h, y + at,
                     residual ? residual + at : nullptr);
        if (is_curved(g.activation)) activate(g.activation, y + at, 1, g.out_w * g.k, 0);
      }
    });
  }

 protected:
  using Convolve = void (*)(const ConvSetup<T>&, const T* filters, Run<T>);

  // Filters are laid out as [vector of channels][tap][j][lane], where the lane is an input channel,
  // and the output channel is that ^ j.
  Channelwise(const ConvSetup<T>& setup, Index group) : g(setup) {
    const Index taps = g.taps(), size = round_up(g.c, L) * taps * group;
    filters_ = g.weights->template get<T>(size, [&](T* to) {
      zero(to, size);
      for (Index c = 0; c < g.c; ++c)
        for (Index j = 0; j < group; ++j) {
          const T* from = g.filters + ((c ^ j) * group + (c & (group - 1))) * taps;
          T* lane = to + (c / L * taps * group + j) * L + c % L;
          for (Index tap = 0; tap < taps; ++tap) lane[tap * group * L] = from[tap];
        }
    });
  }

  // A run has `width` outputs, `spacing` apart. `edge` must test every column that it reads.
  void use(Index width, Index spacing, Convolve interior, Convolve edge) {
    for (Index block = 0; block < g.out_w; block += width * spacing)
      for (Index first = block; first < std::min(g.out_w, block + spacing); ++first) {
        const Index left = first * g.stride_w - g.pad_left;
        const Index right = left + (width - 1) * spacing * g.stride_w + (g.s - 1) * g.dilation_w;
        runs_.push_back({first, left, std::min(width, ceil_div(g.out_w - first, spacing)),
                         left >= 0 && right < g.w ? interior : edge});
      }
  }

  ConvSetup<T> g;

 private:
  struct Place {
    Index first, left, outputs;
    Convolve convolve;
  };

  void convolve_row(const T* image, Index row, T* y, const T* residual) const {
    const Index top = row * g.stride_h - g.pad_top;
    const Index begin = std::min(g.r, ceil_div(std::max<Index>(0, -top), g.dilation_h));
    const Index end = std::clamp(ceil_div(g.h - top, g.dilation_h), begin, g.r);
    const Index line = (top + begin * g.dilation_h) * g.w;
    for (const Place& place : runs_)
      place.convolve(g, filters_,
                     {image, (line + place.left) * g.c, place.left, {begin, end}, y + place.first * g.k,
                      residual ? residual + place.first * g.k : nullptr, place.outputs});
  }

  const T* filters_;
  std::vector<Place> runs_;
};

}  // namespace kp::KP_ISA
