// A convolution algorithm computes in one type and layout. Staging adapts it to the others.
#pragma once

#include <functional>

#include "core/microkernel.h"
#include "kernels/cpu/native/conv2d_kernel.h"

namespace kp::KP_ISA {

// A ConvSpec in the arithmetic type, for as many images as one `run` gets at most.
template <class T>
struct ConvSetup : ConvSpec {
  const T* filters;  // Valid during construction.
  const T* biases;   // Null, or valid for the algorithm's life.

  ConvSetup(const ConvSpec& spec, const T* filters, const T* biases)
      : ConvSpec(spec), filters(filters), biases(biases) {}
};

template <class T>
struct ConvAlgorithm {
  // An algorithm overrides this by declaring its own.
  static constexpr bool kChannelsLast = true;

  virtual ~ConvAlgorithm() = default;
  virtual Index workspace() const = 0;
  virtual void run(Index images, const T* x, const T* residual, T* y, std::byte* scratch) const = 0;
};

template <class T>
struct ConvFactory {
  bool channels_last, pools;
  std::function<ConvAlgorithm<T>*(const ConvSetup<T>&)> make;
};

// Converts type and layout, and pools, a few images at a time, where the algorithm does not.
std::unique_ptr<Runner> stage(const ConvSpec& spec, const ConvFactory<float>& factory);
std::unique_ptr<Runner> stage(const ConvSpec& spec, const ConvFactory<double>& factory);

// The algorithm is constructed from a ConvSetup and `tuning`. It is told to pool only if it `pools`.
template <class Algorithm, class T = float, class... Tuning>
std::unique_ptr<Runner> staged(const ConvSpec& spec, bool pools = false, const Tuning&... tuning) {
  const auto make = [&](const ConvSetup<T>& setup) { return new Algorithm(setup, tuning...); };
  return stage(spec, ConvFactory<T>{Algorithm::kChannelsLast, pools, make});
}

template <template <class> class Algorithm, class... Tuning>
std::unique_ptr<Runner> staged_in_any_type(const ConvSpec& spec, const Tuning&... tuning) {
  if (spec.dtype == Dtype::float64) return staged<Algorithm<double>, double>(spec, false, tuning...);
  return staged<Algorithm<float>>(spec, false, tuning...);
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
