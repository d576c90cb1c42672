// Whose model answers for a device that has none of its own for an operation.
#pragma once

#include "kernels/native/kernel.h"

namespace kp {

// The places of those `lenders` whose models may answer for `device`, the one most like it first.
// Of equals, the earlier stays ahead.
std::vector<std::size_t> lending_order(const Device& device, const std::vector<Device>& lenders);

}  // namespace kp
