// Functions of each lane of a float32 vector that chains have, and that are no layer's activation.
#pragma once

#include "core/curves.h"

namespace kp::KP_ISA {

// Beyond this, `wave` loses precision as it takes away whole turns.
constexpr float kLargestAngle = 8192;

// The sine or the cosine, from the sine of the distance to its nearest zero.
template <bool kCosine>
KP_INLINE Vec<float> wave(Vec<float> x) {
  using V = Vec<float>;
  using Bits = Vec<uint32_t>;
  constexpr float kRounder = 0x1.8p23f, kPhase = kCosine ? 0.5f : 0;
  const V shifted = (x * 0.318309886f + kPhase) + kRounder, zero = shifted - kRounder - kPhase;
  const V rest = x - zero * 3.140625f - zero * 9.67502594e-4f - zero * 1.50995799e-7f;  // Pi in three parts.
  V sum = splat(1.f / 6227020800);
  KP_UNROLL for (float term : {-1.f / 39916800, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1.f}) sum = sum * (rest * rest) + term;
  return bit_cast<V>(bit_cast<Bits>(sum * rest) ^ (bit_cast<Bits>(shifted) << 31));
}

// With x = 2^n m and m near 1, it is n ln 2 + 2 artanh((m - 1) / (m + 1)).
KP_INLINE Vec<float> logarithm(Vec<float> x) {
  using V = Vec<float>;
  using Bits = Vec<uint32_t>;
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const auto subnormal = x < 0x1p-126f;
  const Bits above = bit_cast<Bits>(subnormal ? x * 0x1p23f : x) - kRootOfHalf;
  const V n = __builtin_convertvector(bit_cast<Vec<int32_t>>(above) >> 23, V) - (subnormal ? splat(23.f) : V{});
  const V m = bit_cast<V>((above & 0x7fffff) + kRootOfHalf), ratio = (m - 1.f) / (m + 1.f);
  V sum = splat(2.f / 9);
  KP_UNROLL for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) sum = sum * (ratio * ratio) + term;
  const V positive = x < INFINITY ? n * 0.693147181f + sum * ratio : x;
  return x > 0.f ? positive : x == 0.f ? splat(-INFINITY) : splat(NAN);
}

}  // namespace kp::KP_ISA
