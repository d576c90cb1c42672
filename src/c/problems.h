// The problems of the C interface.
#pragma once

#include "kernels/native/arguments.h"
#include "operand.h"

namespace kp::c {

struct Operands {
  static constexpr std::size_t kMostInputs = 4;

  std::vector<Operand> inputs;  // As a runner takes them, but for those at the end that the problem cannot have.
  std::optional<Operand> weight, bias;
  Operand output;
};

// Of a KP_ constant.
Activation activation_of(std::int32_t constant);

}  // namespace kp::c

struct kp_problem : kp::CheckedProblem {
  kp::c::Operands operands;
};
