// Functions of each lane of a float32 vector. Each passes NaN through.
#pragma once

#include <cmath>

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

// With constant bounds, GCC would compare and blend where one instruction does.
KP_INLINE V within(V x, float least, float most) {
  const V low = in_register(splat(least)), high = in_register(splat(most));
  if (least > -INFINITY) x = low > x ? low : x;
  return most < INFINITY ? (high < x ? high : x) : x;
}

// erfc(sqrt(1/2) |x|) / 2, by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
KP_INLINE V normal_tail(V x) {
  const V t = 1.f / (1.f + 0.3275911f * 0.70710678f * magnitude(x));
  V sum = splat(1.061405429f);
  KP_UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    sum = sum * t + term;
  return 0.5f * sum * t * exp_of_negative(-0.5f * x * x);
}

KP_INLINE V hardswish(V x) { return x * (Clamp<float>(Activation::relu6)(x + 3.f) * (1.f / 6)); }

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

// The activations of real networks, which replace each of N vectors. Every step of one waits for the
// step before it, so a single vector would leave the multipliers idle for most of the time.
constexpr int kAbreast = 4;
constexpr float kLog2e = 1.44269504f;
constexpr float kExponentRounder = 0x1.8p23f + 127;  // Adding it to t leaves the exponent field of 2^round(t) in the low bits.
// Of 2^t for t within a half of zero, to within 2e-7.
constexpr float kPowerTerms[] = {0.00132647273f, 0.00967151305f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.f};

template <int N, class Step>
KP_INLINE void abreast(const Step& step) {
  KP_UNROLL for (int i = 0; i < N; ++i) step(i);
}

// The terms go from the highest power down.
template <int N, int Terms>
KP_INLINE void polynomial(V (&sum)[N], const V (&x)[N], const float (&terms)[Terms]) {
  abreast<N>([&](int i) KP_LAMBDA { sum[i] = splat(terms[0]); });
  KP_UNROLL for (int t = 1; t < Terms; ++t) abreast<N>([&](int i) KP_LAMBDA { sum[i] = in_register(sum[i] * x[i] + terms[t]); });
}

// For t from -126 to 128.
template <int N>
KP_INLINE void power_of_two(V (&t)[N]) {
  V rest[N], sum[N];
  abreast<N>([&](int i) KP_LAMBDA {
    const V shifted = t[i] + kExponentRounder;
    rest[i] = in_register(t[i] - (shifted - kExponentRounder));
    t[i] = in_register(bit_cast<V>(bit_cast<Vec<uint32_t>>(shifted) << 23));
  });
  polynomial(sum, rest, kPowerTerms);
  abreast<N>([&](int i) KP_LAMBDA { t[i] *= sum[i]; });
}

// numerator(x) / (1 + 2^exponent(x)). The power overflows where the result is zero.
template <int N, class Numerator, class Exponent>
KP_INLINE void logistic(V (&x)[N], const Numerator& numerator, const Exponent& exponent) {
  V t[N];
  abreast<N>([&](int i) KP_LAMBDA { t[i] = within(exponent(x[i]), -64.f, 128.f); });
  power_of_two(t);
  abreast<N>([&](int i) KP_LAMBDA { x[i] = numerator(x[i]) / (1.f + t[i]); });
}

template <int N>
KP_INLINE void sigmoid(V (&x)[N]) {
  logistic(x, [](V) KP_LAMBDA { return splat(1.f); }, [](V v) KP_LAMBDA { return v * -kLog2e; });
}

template <int N>
KP_INLINE void silu(V (&x)[N]) {
  logistic(x, [](V v) KP_LAMBDA { return v; }, [](V v) KP_LAMBDA { return v * -kLog2e; });
}

// 1 + tanh(u) is twice the sigmoid of 2u.
template <int N>
KP_INLINE void gelu_tanh(V (&x)[N]) {
  logistic(x, [](V v) KP_LAMBDA { return v; }, [](V v) KP_LAMBDA { return v * (-1.59576912f * kLog2e - 0.0713548163f * kLog2e * v * v); });
}

// max(x, 0) less |x| times the normal distribution's tail, whose logarithm is fitted up to 6. The fit
// is off by at most 7e-8 in the result.
template <int N>
KP_INLINE void gelu(V (&x)[N]) {
  V size[N], tail[N];
  abreast<N>([&](int i) KP_LAMBDA { size[i] = within(magnitude(x[i]), -INFINITY, 6.f); });
  polynomial(tail, size, {6.46123223e-06f, -3.61305878e-05f, -0.000479641363f, 0.00747781971f, -0.0527531406f, -0.459136195f, -1.15111167f, -1.f});
  power_of_two(tail);
  abreast<N>([&](int i) KP_LAMBDA { x[i] = x[i] < -6.f ? V{} : within(x[i], 0.f, INFINITY) - size[i] * tail[i]; });
}

// Applies such a function to rows that are `step` apart, which may be those of `from`. `visit` is
// shown the offset of each whole vector.
template <class Function, class Visit>
KP_INLINE void apply_abreast(float* to, const float* from, Index rows, Index columns, Index step, const Function& function, const Visit& visit) {
  constexpr int L = kLanes<float>;
  const Index whole = columns / L * L;
  Index line = 0, column = 0, left = rows * (columns / L);
  const auto take = [&](auto count) KP_LAMBDA {
    constexpr int N = decltype(count)::value;
    Index at[N];
    V x[N];
    abreast<N>([&](int i) KP_LAMBDA {
      x[i] = load(from + (at[i] = line + column)), visit(at[i]);
      if ((column += L) == whole) column = 0, line += step;
    });
    function(x);
    abreast<N>([&](int i) KP_LAMBDA { store(to + at[i], x[i]); });
  };
  for (; left >= kAbreast; left -= kAbreast) take(std::integral_constant<int, kAbreast>{});
  for (; left; --left) take(std::integral_constant<int, 1>{});
  for (Index row = 0; row < rows && whole < columns; ++row) {
    const Part<float> part(columns - whole);
    V x[] = {part.load(from + row * step + whole)};
    function(x);
    part.store(to + row * step + whole, x[0]);
  }
}

}  // namespace kp::KP_ISA::curves
