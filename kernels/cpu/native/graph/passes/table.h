// The passes of the instruction set being compiled.
#pragma once

#include "core/partition.h"
#include "kernels/cpu/native/graph/passes.h"

namespace kp::KP_ISA {

std::unique_ptr<Runner> plan_chain(const graph::Chain&, int threads);
std::unique_ptr<Runner> plan_reduction(const graph::Reduction&, int threads);
std::unique_ptr<Runner> plan_rows(const graph::Rows&, int threads);
std::unique_ptr<Runner> plan_resampling(const graph::Resampling&, int threads);
std::unique_ptr<Runner> plan_planar_resampling(const graph::Resampling&, int threads);

KP_INLINE float* floats(const Tensor& tensor) { return static_cast<float*>(tensor.data); }

}  // namespace kp::KP_ISA
