// Cuts a result into bricks along three axes, for kernels that run another kernel on each brick.
#pragma once

#include "core/partition.h"

namespace kp::KP_ISA {

// `count` things in equal steps, of which the last may be shorter.
struct Cut {
  Index count, step;

  Cut(Index count, Index most, Index grain = 1) : count(count) {
    const Index units = ceil_div(count, grain), parts = ceil_div(units, std::max<Index>(most, 1));
    step = std::min(count, ceil_div(units, parts) * grain);
  }
  Index parts() const { return ceil_div(count, step); }
  Range operator[](Index part) const { return {part * step, std::min(count, (part + 1) * step)}; }
  Index last() const { return count - (parts() - 1) * step; }
};

// On each axis a brick is a full step long, or shorter. Each size needs a plan of its own.
constexpr int kBrickSizes = 8;

inline int brick_size(const Cut& outer, Range slabs, const Cut& down, Range rows, const Cut& across, Range columns) {
  return 4 * (slabs.size() < outer.step) + 2 * (rows.size() < down.step) + (columns.size() < across.step);
}

// Calls body(number of the size, slabs, rows, columns) for each size that some brick has.
template <class Body>
void each_brick_size(const Cut& outer, const Cut& down, const Cut& across, const Body& body) {
  for (int number = 0; number < kBrickSizes; ++number) {
    const auto size = [&](const Cut& cut, int bit) { return !(number & bit) ? cut.step : cut.last() < cut.step ? cut.last() : 0; };
    if (size(outer, 4) && size(down, 2) && size(across, 1)) body(number, size(outer, 4), size(down, 2), size(across, 1));
  }
}

}  // namespace kp::KP_ISA
