// Max pooling of channels-last maps. Windows are clipped to the image, and NaN passes.
#pragma once

#include "core/simd.h"

namespace kp::KP_ISA {

void max_pool(const PoolSpec& spec, const float* x, float* y);
void max_pool(const PoolSpec& spec, const double* x, double* y);

}  // namespace kp::KP_ISA
