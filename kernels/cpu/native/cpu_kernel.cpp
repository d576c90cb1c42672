#include "kernels/cpu/native/cpu_kernel.h"

namespace kp {

Activation activation_named(std::string_view name) {
  for (const char* const& each : kActivationNames)
    if (name == each) return Activation(&each - kActivationNames);
  throw std::invalid_argument("no activation is named " + std::string(name));
}

CpuKernel::CpuKernel(const char* op, const char* family, const std::string& variant, DtypeSet dtypes) {
  this->op = op, this->family = family, this->dtypes = dtypes;
  backend = "cpu";
  packing = name = backend + "." + family + (variant.empty() ? "" : "." + variant);
}

}  // namespace kp
