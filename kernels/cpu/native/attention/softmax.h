// The steps of a softmax over one row of scores, which has room for whole vectors.
#pragma once

#include "attention/frame.h"

namespace kp::KP_ISA {

// e^x for x <= 0, as 2^n times a polynomial of the rest, to within 2e-7. It is exactly 1 at zero, and
// zero well before it would be subnormal.
KP_INLINE Vec<float> weight_of(Vec<float> x) {
  using V = Vec<float>;
  constexpr float kLog2e = 1.44269504f, kRounder = 0x1.8p23f + 127;  // Leaves n's exponent field in the low bits.
  const V shifted = x * kLog2e + kRounder, rest = x * kLog2e - (shifted - kRounder);
  V sum = splat(0.00132647273f);
  KP_UNROLL for (float term : {0.00967151305f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.f}) sum = sum * rest + term;
  return x < -80.f ? V{} : sum * V(Vec<std::uint32_t>(shifted) << 23);
}

// A NaN in `b` is passed over.
KP_INLINE Vec<float> larger(Vec<float> a, Vec<float> b) { return b > a ? b : a; }

KP_INLINE Vec<float> lane_numbers() {
  Vec<float> numbers;
  KP_UNROLL for (int lane = 0; lane < kLanes<float>; ++lane) numbers[lane] = lane;
  return numbers;
}

// Adds the mask, if there is one, to the `visible` first scores, and hides the rest of `count`.
// Returns the largest score in each lane.
KP_INLINE Vec<float> apply_mask(float* scores, Index count, const float* mask, Index visible) {
  constexpr int L = kLanes<float>;
  Vec<float> most = splat(kMinusInfinity);
  const auto keep = [&](Index j, Vec<float> some) KP_LAMBDA { store(scores + j, some), most = larger(most, some); };
  Index j = 0;
  if (mask)
    for (; j + L <= visible; j += L) keep(j, load(scores + j) + load(mask + j));
  else
    for (; j + L <= visible; j += L) most = larger(most, load(scores + j));
  if (j < visible) {
    const Vec<float> added = mask ? Part<float>(visible - j).load(mask + j) : Vec<float>{};
    keep(j, lane_numbers() < float(visible - j) ? load(scores + j) + added : splat(kMinusInfinity));
    j += L;
  }
  for (; j < count; j += L) store(scores + j, splat(kMinusInfinity));
  return most;
}

// What is taken from the scores. A query that has seen no key must not take infinity from infinity.
KP_INLINE Vec<float> shift_for(Vec<float> largest) { return largest == kMinusInfinity ? Vec<float>{} : largest; }

// Turns scores into weights, and shows each vector of them to `observe`.
template <class Observe>
KP_INLINE void exponentiate(float* scores, Index count, Vec<float> shift, const Observe& observe) {
  for (Index j = 0; j < count; j += kLanes<float>) {
    const Vec<float> weights = weight_of(load(scores + j) - shift);
    store(scores + j, weights), observe(weights);
  }
}

}  // namespace kp::KP_ISA
