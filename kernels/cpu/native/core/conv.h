// A convolution algorithm computes in one type and layout. Staging adapts it to the others.
#pragma once

#include "core/microkernel.h"

namespace kp::KP_ISA {

// A ConvSpec in the arithmetic type, for as many images as one `run` gets at most.
template <class T>
struct ConvSetup : ConvSpec {
  const T* filters;  // Valid during construction.
  const T* biases;   // Null, or valid for the algorithm's life.

  Index group_c() const { return c / groups; }
  Index group_k() const { return k / groups; }
  Index taps() const { return r * s; }
  Index pixels() const { return out_h * out_w; }
};

template <class T>
struct Conv {
  // An algorithm overrides these by declaring its own.
  static constexpr bool kChannelsLast = true;
  static bool pools(const ConvSpec&) { return false; }

  virtual ~Conv() = default;
  virtual Index workspace() const = 0;
  virtual void run(Index images, const T* x, const T* residual, T* y, std::byte* scratch) const = 0;
};

template <class T>
struct ConvFactory {
  bool channels_last, pools;
  std::unique_ptr<Conv<T>> (*make)(const ConvSetup<T>&);
};

// Converts type and layout, and pools, a few images at a time, where the algorithm does not.
std::unique_ptr<ConvOp> stage(const ConvSpec& spec, const ConvFactory<float>& factory);
std::unique_ptr<ConvOp> stage(const ConvSpec& spec, const ConvFactory<double>& factory);

template <class Algorithm, class T = float>
std::unique_ptr<ConvOp> staged(const ConvSpec& spec) {
  const auto make = [](const ConvSetup<T>& setup) -> std::unique_ptr<Conv<T>> {
    return std::make_unique<Algorithm>(setup);
  };
  return stage(spec, ConvFactory<T>{Algorithm::kChannelsLast, Algorithm::pools(spec), make});
}

template <template <class> class Algorithm>
std::unique_ptr<ConvOp> staged_in_any_type(const ConvSpec& spec) {
  if (spec.dtype == Dtype::float64) return staged<Algorithm<double>, double>(spec);
  return staged<Algorithm<float>>(spec);
}

// Walks output pixels in memory order.
struct Pixel {
  Index image, row, column;

  Pixel(Index index, Index height, Index width)
      : image(index / (height * width)), row(index / width % height), column(index % width) {}

  // By at most the rest of the row.
  void advance(Index count, Index height, Index width) {
    if ((column += count) < width) return;
    column = 0;
    if (++row == height) row = 0, ++image;
  }
};

KP_INLINE bool inside(Index position, Index size) { return std::size_t(position) < std::size_t(size); }

}  // namespace kp::KP_ISA
