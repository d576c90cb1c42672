// How the resampling passes read their tables of taps.
#pragma once

#include "core/activation.h"
#include "graph/passes/table.h"

namespace kp::KP_ISA {

using Tap = graph::Taps::Tap;

// The taps of one output.
struct Window {
  const Tap *begin, *end;
  Window(const graph::Taps& taps, Index output)
      : begin(taps.taps.data() + taps.starts[output]), end(taps.taps.data() + taps.starts[output + 1]) {}
};

// What a maximum, or a sum, starts from.
template <bool kMaximum>
KP_INLINE Vec<float> no_taps() {
  return splat(kMaximum ? -std::numeric_limits<float>::infinity() : -0.f);
}

template <bool kMaximum, class Weight>
KP_INLINE Vec<float> with_tap(Vec<float> so_far, Vec<float> value, Weight weight) {
  return kMaximum ? pool_max(value, so_far) : so_far + weight * value;
}

// Those of the spatial axis with this number, with positions as offsets in x.
inline graph::Taps strided_taps(const graph::Resampling& g, std::size_t axis) {
  graph::Taps taps = g.taps[axis];
  for (Tap& tap : taps.taps) tap.position *= g.x.strides[2 + axis];
  return taps;
}

// The taps of each row of the result, with positions as offsets in x. A volume is read as a tall image.
inline graph::Taps row_taps(const graph::Resampling& g) {
  if (g.taps.size() == 2) return strided_taps(g, 0);
  const graph::Taps planes = strided_taps(g, 0), rows = strided_taps(g, 1);
  graph::Taps both;
  for (Index plane = 0; plane < planes.outputs(); ++plane) {
    for (Index row = 0; row < rows.outputs(); ++row) {
      const Window deep(planes, plane), down(rows, row);
      for (const Tap* a = deep.begin; a < deep.end; ++a)
        for (const Tap* b = down.begin; b < down.end; ++b) both.taps.push_back({a->position + b->position, a->weight * b->weight});
      both.starts.push_back(Index(both.taps.size()));
    }
  }
  return both;
}

// Where a row of that tall image starts. An image is one plane, whose stride is never used.
inline Index row_offset(const graph::Form& result, Index row) {
  const Index plane_rows = result.shape.end()[-2];
  return row / plane_rows * result.strides[2] + row % plane_rows * result.strides.end()[-2];
}

}  // namespace kp::KP_ISA
