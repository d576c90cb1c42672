#include "core/activation.h"

#include <cmath>

namespace kp::KP_ISA {
namespace {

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

// erfc by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
KP_INLINE V gelu(V x) {
  const V t = 1.f / (1.f + 0.3275911f * 0.70710678f * magnitude(x));
  V sum = splat(1.061405429f);
  KP_UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    sum = sum * t + term;
  const V tail = 0.5f * sum * t * exp_of_negative(-0.5f * x * x);
  return x * (x < 0.f ? tail : 1.f - tail);
}

KP_INLINE V hardswish(V x) { return x * (Clamp<float>(Activation::relu6)(x + 3.f) * (1.f / 6)); }

template <V (*Function)(V)>
void apply(float* values, Index rows, Index columns, Index step) {
  for (; rows; --rows, values += step)
    each_vector<float>(columns, [&](Index i, auto part) KP_LAMBDA {
      part.store(values + i, Function(part.load(values + i)));
    });
}

}  // namespace

void activate(Activation activation, float* values, Index rows, Index columns, Index step) {
  if (activation == Activation::silu) apply<silu>(values, rows, columns, step);
  else if (activation == Activation::gelu) apply<gelu>(values, rows, columns, step);
  else apply<hardswish>(values, rows, columns, step);
}

void activate(Activation activation, double* values, Index rows, Index columns, Index step) {
  for (; rows; --rows, values += step)
    for (Index i = 0; i < columns; ++i) values[i] = activated(activation, values[i]);
}

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::relu: return x < 0 ? 0 : x;
    case Activation::relu6: return std::clamp(x, 0.0, 6.0);
    case Activation::silu: return x / (1 + std::exp(-x));
    case Activation::gelu: return x * std::erfc(-x * M_SQRT1_2) / 2;
    case Activation::hardswish: return x * std::clamp(x + 3, 0.0, 6.0) / 6;
    default: return x;
  }
}

}  // namespace kp::KP_ISA
