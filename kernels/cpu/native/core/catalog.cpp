#include <stdexcept>

#include "algorithms.h"
#include "core/activation.h"
#include "core/pool.h"

namespace kp::KP_ISA {

#define KP_DECLARE_CONV(name) std::unique_ptr<ConvOp> make_##name(const ConvSpec&);
#define KP_DECLARE_MATMUL(name) std::unique_ptr<MatmulOp> make_##name(const MatmulSpec&);
#define KP_TRY(name) \
  if (algorithm == #name) return make_##name(spec);

KP_CONVS(KP_DECLARE_CONV)
KP_MATMULS(KP_DECLARE_MATMUL)

static std::unique_ptr<ConvOp> make_conv(const std::string& algorithm, const ConvSpec& spec) {
  KP_CONVS(KP_TRY)
  throw std::invalid_argument("no convolution algorithm has that name");
}

static std::unique_ptr<MatmulOp> make_matmul(const std::string& algorithm, const MatmulSpec& spec) {
  KP_MATMULS(KP_TRY)
  throw std::invalid_argument("no matmul algorithm has that name");
}

template <class T>
static void activate_all(Activation activation, T* values, Index count) {
  if (is_curved(activation)) return activate(activation, values, 1, count, 0);
  const Clamp<T> clamp(activation);
  each_vector<T>(count, [&](Index i, auto part) KP_LAMBDA {
    part.store(values + i, clamp(part.load(values + i)));
  });
}

static void activate_any(Activation activation, Dtype dtype, void* values, Index count) {
  if (dtype == Dtype::float64) activate_all(activation, static_cast<double*>(values), count);
  else activate_all(activation, static_cast<float*>(values), count);
}

// Initialised at compile time: no code of an instruction set may run before it is chosen.
extern const Catalog catalog = {kIsa, make_conv, make_matmul, activate_any, max_pool};

}  // namespace kp::KP_ISA
