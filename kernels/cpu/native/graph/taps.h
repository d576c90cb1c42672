// Which pixels a pooling, a resizing or an edge padding reads.
#pragma once

#include "kernels/cpu/native/graph/passes.h"

namespace kp::graph {

// Along an input of `size`, where `axis` counts from the first after the channels. `sizes` are the node's.
Taps taps_of(const Node&, const Shape& sizes, int axis, Index size);

// For an axis of this size that stays as it is.
Taps unchanged(Index size);

// Whether the windows are so large that the last axis is better given a pass of its own.
bool is_quicker_in_two_passes(const std::vector<Taps>&);

}  // namespace kp::graph
