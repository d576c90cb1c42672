// The base of the convolution kernels. It adds the cost of staging (core/conv.h) to what a kernel
// says of its own algorithm.
#pragma once

#include "kernels/cpu/native/cpu_kernel.h"
#include "kernels/operations/conv2d/problem.h"

namespace kp {

// Its weight is row-major (K, C/groups, R, S). Its runner's inputs are x and a residual.
using ConvSpec = Spec<Conv2d>;

constexpr Index kStagedImageBytes = 4 << 20;  // Images are staged together up to this size.

class ConvKernel : public KernelOf<Conv2d> {
 protected:
  ConvKernel(const char* family, const std::string& variant, DtypeSet dtypes)
      : KernelOf("conv2d", family, variant, dtypes) {}

  // The most bytes that one thread uses.
  virtual double scratch(const Conv2d&, const Machine&) const { return 0; }
  // An estimate of all threads' cycles together.
  virtual double cycles(const Conv2d&, const Machine&) const = 0;
  // How many pieces the work divides into, where that limits the threads.
  virtual Index tasks(const Conv2d&, const Machine&) const { return 0; }
  // The elements of the prepared weights.
  virtual double packed_weights(const Conv2d& p, const Machine& machine) const {
    return double(p.depth()) * p.groups * machine.padded(p.group_k());
  }
  // The layout that the algorithm computes in.
  virtual bool channels_last(const Conv2d&) const { return true; }
  // Whether the algorithm can pool by itself.
  virtual bool pools(const Conv2d&) const { return false; }

  double workspace_bytes(const Conv2d&, const Machine&) const override;
  double call_ms(const Conv2d&, const Machine&) const override;
  double prepare_ms(const Conv2d&, const Machine&) const override;

 private:
  bool converts(const Conv2d& p) const {
    return channels_last(p) != p.channels_last || p.dtype != traits(p.dtype).accumulator;
  }
};

}  // namespace kp
