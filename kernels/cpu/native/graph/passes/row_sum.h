// The sum of a function of each element of a row.
#pragma once

#include "core/partition.h"

namespace kp::KP_ISA {

// `inside` in the first `count` lanes, and `outside` in the others.
KP_INLINE Vec<float> first_lanes(Index count, Vec<float> inside, Vec<float> outside) {
  static constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers) < float(count) ? inside : outside;
}

template <int Width>
struct Swap {
  static constexpr int lane(int i) { return i ^ Width; }
};

// Combines all the lanes of a vector.
template <int Width = kLanes<float> / 2, class Combine>
KP_INLINE float across_lanes(Vec<float> values, const Combine& combine) {
  values = combine(values, shuffle<Swap<Width>>(values, values));
  if constexpr (Width > 1) return across_lanes<Width / 2>(values, combine);
  else return values[0];
}

// Sums term(offset, part) over the vectors of `count` elements. Short runs are summed in float32, and
// the runs in float64, so the error does not grow with the row.
template <class Term>
KP_INLINE double row_sum(Index count, const Term& term) {
  constexpr Index L = kLanes<float>, kRun = 128 * L;
  double total = 0;
  for (Index at = 0; at < count;) {
    const Index end = std::min(count, at + kRun);
    Vec<float> sums[4] = {};
    for (; at + 4 * L <= end; at += 4 * L) {
      KP_UNROLL for (int v = 0; v < 4; ++v) sums[v] += term(at + v * L, Whole<float>{});
    }
    for (; at < end; at += L) sums[0] += first_lanes(end - at, term(at, Part<float>(end - at)), Vec<float>{});
    total += across_lanes(sums[0] + sums[1] + (sums[2] + sums[3]), [](auto a, auto b) KP_LAMBDA { return a + b; });
  }
  return total;
}

}  // namespace kp::KP_ISA
