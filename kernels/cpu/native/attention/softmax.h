// The steps of a softmax over one row of scores, which has room for whole vectors.
#pragma once

#include "attention/frame.h"
#include "core/curves.h"

namespace kp::KP_ISA {

// Replaces each x <= 0 by e^x. It is exactly 1 at zero, and zero well before it would be subnormal.
template <int N>
KP_INLINE void exponentiate(Vec<float> (&x)[N]) {
  using namespace curves;
  V rest[N], sum[N];
  abreast<N>([&](int i) KP_LAMBDA {
    const V shifted = x[i] * kLog2e + kExponentRounder;
    const auto kept = ~(x[i] < -80.f);
    rest[i] = in_register(kept ? x[i] * kLog2e - (shifted - kExponentRounder) : V{});
    x[i] = in_register(kept ? V(Vec<std::uint32_t>(shifted) << 23) : V{});
  });
  polynomial(sum, rest, kPowerTerms);
  abreast<N>([&](int i) KP_LAMBDA { x[i] *= sum[i]; });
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

// Turns some scores of N rows into weights, and calls observe(row, weights) for each vector of them.
template <int N, class Observe>
KP_INLINE void weigh_rows(float* scores, Index pitch, Range some, const Vec<float> (&shifts)[N], const Observe& observe) {
  for (float* at = scores + some.begin; at < scores + some.end; at += kLanes<float>) {
    Vec<float> x[N];
    KP_UNROLL for (int i = 0; i < N; ++i) x[i] = load(at + i * pitch) - shifts[i];
    exponentiate(x);
    KP_UNROLL for (int i = 0; i < N; ++i) store(at + i * pitch, x[i]), observe(i, x[i]);
  }
}

}  // namespace kp::KP_ISA
