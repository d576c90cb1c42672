// The base of the matrix-product kernels. It adds the cost of staging the half types
// (core/matmul.h) to what a kernel says of its own algorithm.
#pragma once

#include "kernels/cpu/native/cpu_kernel.h"
#include "kernels/operations/matmul/problem.h"

namespace kp {

// Its weight is a constant b, or absent. Its runner's inputs are a and b. All have three axes.
using MatmulSpec = Spec<Matmul>;

constexpr Index kStagedProductBytes = 1 << 20;  // Products are staged together up to this size.

class MatmulKernel : public KernelOf<Matmul> {
 public:
  std::string weight_form(const Problem& p, const Device& device) const override {
    return KernelOf::weight_form(p, device) + (own(p).trans_b ? " transposed" : "");
  }

 protected:
  MatmulKernel(const char* family, const std::string& variant, DtypeSet dtypes = kFloatingPoint)
      : KernelOf("matmul", family, variant, dtypes) {}

  // The most bytes that all threads use together.
  virtual double scratch(const Matmul&, const Machine&) const { return 0; }
  // An estimate of all threads' cycles together.
  virtual double cycles(const Matmul&, const Machine&) const = 0;
  // How many pieces the work divides into, where that limits the threads.
  virtual Index tasks(const Matmul&, const Machine&) const { return 0; }
  // Of the operands and the result, as a call finds them.
  virtual double bytes_read(const Matmul& p) const {
    const int wider = traits(traits(p.dtype).accumulator).bytes - traits(p.dtype).bytes;
    return p.bytes + p.constant_b * double(p.batch) * p.k * p.n * wider;
  }

  double workspace_bytes(const Matmul&, const Machine&) const override;
  double call_ms(const Matmul&, const Machine&) const override;
  double prepare_ms(const Matmul&, const Machine&) const override;
};

}  // namespace kp
