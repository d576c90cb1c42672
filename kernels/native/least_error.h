// A bound that rules a kernel out under a tight budget, without asking it about the problem.
#pragma once

#include "kernels/native/kernel.h"

namespace kp {

// For 16-bit integers it is half a step of each operand, whose norms are at most 2^15 and 2^16 steps.
inline double least_error(const Kernel& kernel) { return kernel.arithmetic == "int16" ? 0x1p-16 + 0x1p-17 : 0; }

}  // namespace kp
