// Activations. Each passes NaN through, as PyTorch's do.
#pragma once

#include <limits>

#include "core/simd.h"

namespace kp::KP_ISA {

// No activation, ReLU and ReLU6 are clamps, which kernels apply in registers.
template <class T>
struct Clamp {
  Vec<T> low, high;

  KP_INLINE explicit Clamp(Activation activation) {
    constexpr T infinity = std::numeric_limits<T>::infinity();
    const bool six = activation == Activation::relu6;
    low = splat<T>(six || activation == Activation::relu ? 0 : -infinity);
    high = splat<T>(six ? 6 : infinity);
  }
  KP_INLINE Vec<T> operator()(Vec<T> value) const {
    value = low > value ? low : value;
    return high < value ? high : value;
  }
};

// The others are applied by `activate`, to results that are still in L1.
constexpr bool is_curved(Activation activation) { return activation > Activation::relu6; }

// Applies a curved activation in place, to rows that are `step` apart.
void activate(Activation activation, float* values, Index rows, Index columns, Index step);
void activate(Activation activation, double* values, Index rows, Index columns, Index step);

// Any activation of one value.
double activated(Activation activation, double value);

// The larger, or NaN if either is.
template <class V>
KP_INLINE V pool_max(V a, V b) {
  return a != a ? a : a > b ? a : b;
}

}  // namespace kp::KP_ISA
