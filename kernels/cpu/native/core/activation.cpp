#include "core/activation.h"

#include <cmath>

#include "core/curves.h"

namespace kp::KP_ISA {
namespace {

using namespace curves;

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
