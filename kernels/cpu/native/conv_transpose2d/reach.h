// Finds the taps and inputs that meet at an output, for the kernels that sum one output at a time.
#pragma once

#include "core/simd.h"
#include "kernels/operations/conv_transpose2d/problem.h"

namespace kp::KP_ISA {

class Reach {
 public:
  // Term j, of `count`, has tap `tap + j * axis.tap_step` and input `input - j * axis.gap`.
  struct Terms {
    Index tap, input, count;
  };

  explicit Reach(const TransposedAxis& axis) : axis(axis), first_(std::min(axis.stride, axis.outputs), Terms{}) {
    for (Index phase = 0; phase < axis.phases(); ++phase) {
      const Index start = axis.output(0, phase), output = (start % axis.stride + axis.stride) % axis.stride;
      if (output < axis.outputs) first_[output] = {phase, (output - start) / axis.stride, axis.taps_of(phase)};
    }
  }

  // Of output `strides * axis.stride + rest`.
  KP_INLINE Terms at(Index strides, Index rest) const {
    Terms terms = first_[rest];
    if ((terms.input += strides) >= axis.size) {
      const Index beyond = (terms.input - axis.size) / axis.gap + 1;
      terms = {terms.tap + beyond * axis.tap_step, terms.input - beyond * axis.gap, terms.count - beyond};
    }
    if (terms.count <= 0 || terms.input < 0) return {};
    if (terms.input < (terms.count - 1) * axis.gap) terms.count = terms.input / axis.gap + 1;
    return terms;
  }
  Terms at(Index output) const { return at(output / axis.stride, output % axis.stride); }

  const TransposedAxis axis;

 private:
  std::vector<Terms> first_;  // Of the outputs within the first stride, were the input endless.
};

}  // namespace kp::KP_ISA
