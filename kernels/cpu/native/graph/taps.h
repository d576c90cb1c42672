// Which pixels a pooling, a resizing or an edge padding reads.
#pragma once

#include "kernels/cpu/native/graph/passes.h"

namespace kp::graph {

// Along an input of `size`, where `axis` counts from the first after the channels. `sizes` are the node's.
Taps taps_of(const Node&, const Shape& sizes, int axis, Index size);

}  // namespace kp::graph
