// The base of the transposed convolution kernels. They are staged as convolutions are (core/conv.h).
#pragma once

#include "core/conv.h"
#include "kernels/operations/conv_transpose2d/problem.h"

namespace kp::KP_ISA {

// Its weight is row-major (C, K/groups, R, S). Its name is cpu.FAMILY.transposed.VARIANT.
class TransposedKernel : public ConvKernel {
 protected:
  TransposedKernel(const char* family, const std::string& variant, DtypeSet dtypes)
      : ConvKernel(family, variant.empty() ? "transposed" : "transposed." + variant, dtypes) {
    op = "conv_transpose2d";
  }

  double packed_weights(const Conv2d& p, const Machine&) const override { return double(p.c) * p.group_k() * p.taps(); }
};

}  // namespace kp::KP_ISA
