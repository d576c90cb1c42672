// The catalog of the instruction set being compiled.
#include "core/activation.h"
#include "core/pool.h"
#include "kernel_list.h"

namespace kp::KP_ISA {

// The build lists each kernel's file, NAME.cpp, which defines add_NAME.
#define KP_DECLARE(name) void add_##name(Catalog&);
KP_KERNEL_FILES(KP_DECLARE)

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

Catalog contents() {
  Catalog catalog{kIsa.name, {}, activate_any, max_pool};
#define KP_ADD(name) add_##name(catalog);
  KP_KERNEL_FILES(KP_ADD)
  return catalog;
}

}  // namespace kp::KP_ISA
