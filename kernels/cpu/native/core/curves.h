// Functions of each lane of a float32 vector. Each passes NaN through.
#pragma once

#include "core/activation.h"

namespace kp::KP_ISA::curves {

using V = Vec<float>;

// e^x for x <= 0, as 2^n times a Taylor polynomial of the rest. Zero below float32's normal range.
KP_INLINE V exp_of_negative(V x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves round(v) in the low bits.
  const V shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const V rest = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts.
  V sum = splat(1.f / 5040);
  KP_UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    sum = sum * rest + term;
  const V power = bit_cast<V>((bit_cast<Vec<uint32_t>>(shifted) + 127) << 23);
  return x < -87.f ? V{} : sum * power;
}

KP_INLINE V magnitude(V x) { return bit_cast<V>(bit_cast<Vec<uint32_t>>(x) & 0x7fffffff); }

KP_INLINE V silu(V x) {
  const V decay = exp_of_negative(-magnitude(x));
  return (x < 0.f ? x * decay : x) / (1.f + decay);
}

// erfc(sqrt(1/2) |x|) / 2, by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
KP_INLINE V normal_tail(V x) {
  const V t = 1.f / (1.f + 0.3275911f * 0.70710678f * magnitude(x));
  V sum = splat(1.061405429f);
  KP_UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    sum = sum * t + term;
  return 0.5f * sum * t * exp_of_negative(-0.5f * x * x);
}

KP_INLINE V gelu(V x) {
  const V tail = normal_tail(x);
  return x * (x < 0.f ? tail : 1.f - tail);
}

KP_INLINE V hardswish(V x) { return x * (Clamp<float>(Activation::relu6)(x + 3.f) * (1.f / 6)); }

KP_INLINE V sigmoid(V x) {
  const V decay = exp_of_negative(-magnitude(x));
  return (x < 0.f ? decay : splat(1.f)) / (1.f + decay);
}

// 1 + tanh(u) is twice the sigmoid of 2u.
KP_INLINE V gelu_tanh(V x) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); }

// Halving the argument keeps the power of two in range, up to where the result overflows.
KP_INLINE V exp(V x) {
  const V half = exp_of_negative(-0.5f * magnitude(x)), root = x < 0.f ? half : 1.f / half;
  return root * root;
}

// These two take a Taylor series near zero, where their formulas lose relative precision.
KP_INLINE V tanh(V x) {
  const V decay = exp_of_negative(-2.f * magnitude(x)), far = (1.f - decay) / (1.f + decay);
  V near = splat(62.f / 2835);
  KP_UNROLL for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) near = near * (x * x) + term;
  return magnitude(x) < 0.25f ? x * near : x < 0.f ? -far : far;
}

KP_INLINE V erf(V x) {
  const V far = 1.f - 2.f * normal_tail(1.41421356f * x);
  V near = splat(-1.f / 1320);
  KP_UNROLL for (float term : {1.f / 216, -1.f / 42, 1.f / 10, -1.f / 3, 1.f}) near = near * (x * x) + term;
  return magnitude(x) < 0.5f ? 1.12837917f * x * near : x < 0.f ? -far : far;
}

KP_INLINE V sqrt(V x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  return V{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
#endif
}

}  // namespace kp::KP_ISA::curves
