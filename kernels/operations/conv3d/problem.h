// A 3-D convolution, as problem.py defines it.
#pragma once

#include "kernels/native/problem.h"

namespace kp {

struct Conv3d : Problem {
  struct Axis {
    Index size, taps, stride, dilation, before, after, outputs;

    // The length of padded input that so many outputs in a row read.
    Index span(Index count) const { return (count - 1) * stride + (taps - 1) * dilation + 1; }
    // The position in the input, which may be in the padding, that an output reads through a tap.
    Index source(Index output, Index tap = 0) const { return output * stride - before + tap * dilation; }
  };

  Index n, c, k, groups;
  Axis d, h, w;
  bool channels_last;

  explicit Conv3d(const Fields& fields);
  void describe(Features& features, Index units) const override;

  Index group_c() const { return c / groups; }
  Index group_k() const { return k / groups; }
  Index taps() const { return d.taps * h.taps * w.taps; }
  Index depth() const { return group_c() * taps(); }
  // These are of one volume.
  Index input_voxels() const { return d.size * h.size * w.size; }
  Index voxels() const { return d.outputs * h.outputs * w.outputs; }
};

}  // namespace kp
