#include "core/activation.h"

#include <cmath>

#include "core/curves.h"

namespace kp::KP_ISA {
namespace {

using namespace curves;

template <class Function>
KP_INLINE void apply(float* values, Index rows, Index columns, Index step, const Function& function) {
  for (; rows; --rows, values += step)
    each_vector<float>(columns, [&](Index i, auto part) KP_LAMBDA {
      part.store(values + i, function(part.load(values + i)));
    });
}

}  // namespace

void activate(Activation activation, float* values, Index rows, Index columns, Index step) {
#define KP_CURVE(name) \
  case Activation::name: return apply_abreast(values, values, rows, columns, step, [](auto& x) KP_LAMBDA { name(x); }, [](Index) {})
  switch (activation) {
    KP_CURVE(silu);
    KP_CURVE(gelu);
    KP_CURVE(gelu_tanh);
    KP_CURVE(sigmoid);
    case Activation::hardswish: return apply(values, rows, columns, step, [](V x) KP_LAMBDA { return hardswish(x); });
    case Activation::leaky_relu: return apply(values, rows, columns, step, [=](V x) KP_LAMBDA { return x > 0.f ? x : x * activation.slope; });
    default: return;
  }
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
    case Activation::gelu_tanh: return x / (1 + std::exp(-2 * M_2_SQRTPI * M_SQRT1_2 * (x + 0.044715 * x * x * x)));
    case Activation::sigmoid: return 1 / (1 + std::exp(-x));
    case Activation::leaky_relu: return x > 0 ? x : x * activation.slope;
    default: return x;
  }
}

}  // namespace kp::KP_ISA
