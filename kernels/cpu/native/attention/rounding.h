// Rounds attention's operands to pairs of int16. As in core/paired.h, the rows of one factor and the
// columns of the other are scaled to norms whose product is under 2^31, so that no sum overflows.
//
// Values that are one vector apart make a pair, which takes no shuffle.
#pragma once

#include "attention/products.h"
#include "attention/softmax.h"

namespace kp::KP_ISA {

// Rounding adds at most the square root of the length to a norm.
constexpr Index kLongestRounded = 1024;
constexpr float kRowNorm = 32700, kColumnNorm = 65400, kLargestInt16 = 32767;
static_assert((kRowNorm + 32.0) * (kColumnNorm + 32.0) < 0x1p31 && kLongestRounded <= 32 * 32);

// A float32 sum of squares is exact enough within this range. Beside a weight of 1, or a query or a
// key that is under it, what is below it counts as zero.
constexpr float kLeastSquares = 1e-30f, kMostSquares = 1e14f;

inline Index pairs_in(Index count) {
  constexpr Index L = kLanes<float>;
  return count / (2 * L) * L + std::min(count % (2 * L), L);
}

KP_INLINE Vec<float> paired(Bits low, Bits high) { return Vec<float>((low & 0xffff) | high << 16); }

KP_INLINE Bits nearest(Vec<float> values, Vec<float> factor) {
  return Bits(values * factor + 0x1.8p23f);  // The addition leaves the whole number in the low bits.
}

KP_INLINE Vec<float> roots(Vec<float> squares) {
  KP_UNROLL for (int lane = 0; lane < kLanes<float>; ++lane) squares[lane] = __builtin_sqrtf(squares[lane]);
  return squares;
}

// Sets the scales that undo the factors, which give rows with these sums of squares their norm.
KP_INLINE Vec<float> row_factors(Vec<float> squares, float* scales) {
  const Vec<float> norms = roots(squares);
  store(scales, norms * (1 / kRowNorm));
  return squares > kLeastSquares ? kRowNorm / norms : Vec<float>{};
}

// Queries or keys. Returns the largest norm, which is infinite if the rows cannot be rounded.
inline float round_tokens(Matrix to, float* scales, Operand<float> from, Index count, Index width) {
  using V = Vec<float>;
  constexpr int L = kLanes<float>;
  V most = {};
  for (Index first = 0; first < count; first += L) {
    const auto token = [&](Index i) KP_LAMBDA { return from.data + std::min(first + i, count - 1) * from.step; };
    V sums[L] = {};
    each_vector<float>(width, [&](Index e, auto part) KP_LAMBDA {
      KP_UNROLL for (int i = 0; i < L; ++i) sums[i] += part.load(token(i) + e) * part.load(token(i) + e);
    });
    const V squares = lane_sums<float>(sums), factors = row_factors(squares, scales + first);
    most = larger(most, squares < kMostSquares ? squares : splat(-kMinusInfinity));
    for (Index i = 0; i < std::min<Index>(L, count - first); ++i) {
      const V factor = splat(factors[i]);
      const auto round = [&](Index e, V low, V high) KP_LAMBDA { store(to.row(first + i) + e / 2, paired(nearest(low, factor), nearest(high, factor))); };
      const float* values = token(i);
      Index e = 0;
      for (; e + 2 * L <= width; e += 2 * L) round(e, load(values + e), load(values + e + L));
      if (e < width) round(e, Part<float>(width - e).load(values + e), e + L < width ? Part<float>(width - e - L).load(values + e + L) : V{});
    }
  }
  float largest = 0;
  for (int lane = 0; lane < L; ++lane) largest = std::max(largest, most[lane]);
  return std::sqrt(largest);
}

// Each column of the values has its own scale. Returns false if they cannot be rounded.
inline bool round_values(Matrix to, float* scales, Operand<float> from, Index count, Index width) {
  using V = Vec<float>;
  constexpr int L = kLanes<float>;
  bool rounds = true;
  for (const Range columns : Blocks({0, width}, kNR<float>, L)) {
    const auto each_vector_of = [&](const auto& body) KP_LAMBDA {
      KP_UNROLL for (int v = 0; v < kNV; ++v)
        if (const Index e = columns.begin + v * L; e < columns.end) body(v, e, Part<float>(columns.end - e));
    };
    V squares[kNV] = {}, most[kNV] = {}, factors[kNV] = {};
    for (Index key = 0; key < count; ++key)
      each_vector_of([&](int v, Index e, Part<float> part) KP_LAMBDA {
        const V values = part.load(from.data + key * from.step + e);
        squares[v] += values * values, most[v] = larger(most[v], V(Bits(values) & 0x7fffffff));
      });
    each_vector_of([&](int v, Index e, Part<float>) KP_LAMBDA {
      const auto ordinary = (squares[v] < kMostSquares) & ((squares[v] > kLeastSquares) | (most[v] == 0));
      for (int lane = 0; lane < L; ++lane) rounds &= ordinary[lane] != 0;
      const V scale = larger(roots(squares[v]) / kColumnNorm, most[v] / kLargestInt16);
      store(scales + e, scale), factors[v] = scale > 0 ? 1 / scale : V{};
    });
    for (Index pair = 0; pair < pairs_in(count); ++pair) {
      const Index key = pair + pair / L * L;
      each_vector_of([&](int v, Index e, Part<float> part) KP_LAMBDA {
        const float* low = from.data + key * from.step + e;
        const V high = key + L < count ? part.load(low + L * from.step) : V{};
        store(to.row(pair) + e, paired(nearest(part.load(low), factors[v]), nearest(high, factors[v])));
      });
    }
  }
  return rounds;
}

// In place. Most weights may be under half a step, and rounding to the nearest would lose them all. So
// each of a run's places rounds up from another threshold, and on average nothing is lost.
KP_INLINE void round_weights(float* weights, Index count, Vec<float> factor) {
  using V = Vec<float>;
  constexpr int L = kLanes<float>;
  const V even = (lane_numbers() + 0.25f) / L, odd = 1 - even;
  const auto whole = [&](Index j, V offsets) KP_LAMBDA { return Bits(__builtin_convertvector(load(weights + j) * factor + offsets, Pairs)); };
  for (Index j = 0; j < count; j += 2 * L) store(weights + j / 2, V(whole(j, even) | (j + L < count ? whole(j + L, odd) << 16 : Bits{})));
}

}  // namespace kp::KP_ISA
