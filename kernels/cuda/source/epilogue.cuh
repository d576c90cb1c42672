// What every kernel does to a finished sum: activation(sum + bias + residual).
#pragma once
#include <common.cuh>

enum Activation { kNone = -1, kRelu, kRelu6, kSilu, kGelu, kHardswish };

// Each comparison is written so that a NaN passes through it.
template <class S> DEVICE S clamp_to_six(S v) { return v < 0 ? S(0) : v > 6 ? S(6) : v; }
template <class S> DEVICE S larger(S a, S b) { return a > b || a != a ? a : b; }

// Out of line, since a copy for each of a thread's sums would be most of a kernel's code.
template <class S> OUTLINED S activate_smoothly(S v, int activation) {
  if (activation == kSilu) return v / (1 + exp(-v));
  if (activation == kGelu) return v * erfc(v * S(-0.70710678118654752440)) / 2;
  return v * clamp_to_six(v + 3) / 6;
}

struct Epilogue {
  const void* bias;      // Or null.
  const void* residual;  // Or null. It is laid out as the result is.
  int activation;

  template <class T> DEVICE Sum<T> bias_of(Long channel) const {
    return bias ? widen(load(static_cast<const T*>(bias) + channel)) : 0;
  }

  template <class S> DEVICE S activate(S v) const {
    if (activation == kNone) return v;
    if (activation == kRelu) return v < 0 ? S(0) : v;
    return activation == kRelu6 ? clamp_to_six(v) : activate_smoothly(v, activation);
  }

  // Finishes and stores N neighbouring sums, to which the bias has been added.
  template <class T, int N> DEVICE void emit(T* result, Long offset, Vector<Sum<T>, N> sums) const {
    if (residual) {
      const auto added = load_widened<N>(static_cast<const T*>(residual) + offset);
#pragma unroll
      for (int i = 0; i < N; ++i) sums.at[i] += added.at[i];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) sums.at[i] = activate(sums.at[i]);
    store_narrowed(result + offset, sums);
  }
};
