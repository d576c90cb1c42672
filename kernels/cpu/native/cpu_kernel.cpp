#include "kernels/cpu/native/cpu_kernel.h"

#include <charconv>

namespace kp {

Activation activation_named(std::string_view name) {
  const std::size_t space = name.find(' ');
  float slope = 0;
  if (space != name.npos) std::from_chars(name.data() + space + 1, name.data() + name.size(), slope);
  for (const char* const& each : kActivationNames)
    if (name.substr(0, space) == each) return {Activation::Kind(&each - kActivationNames), slope};
  throw std::invalid_argument("no activation is named " + std::string(name));
}

CpuKernel::CpuKernel(const char* op, const char* family, const std::string& variant, DtypeSet dtypes) {
  this->op = op, this->family = family, this->dtypes = dtypes;
  backend = "cpu";
  packing = name = backend + "." + family + (variant.empty() ? "" : "." + variant);
}

void CpuKernel::set_precision(Precision wanted) {
  if ((precision = wanted) == Precision::full) return;
  // A pair holds bfloat16 operands unchanged. Rounding to int16 takes scales that outputs share.
  const bool rounds = precision == Precision::int16;
  arithmetic = rounds ? "int16" : "bfloat16";
  dtypes = rounds ? kSummedInFloat32 : DtypeSet{Dtype::bfloat16};
  exact = exact && !rounds;
  counterpart = name;
  name += "." + arithmetic, packing += "." + arithmetic;
}

}  // namespace kp
