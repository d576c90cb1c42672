// A transposed convolution, as problem.py defines it.
#pragma once

#include <numeric>

#include "kernels/operations/conv2d/problem.h"

namespace kp {

// It has a convolution's sizes, so the CPU kernels stage types and layouts for both alike. Here the
// weight is (C, K/groups, R, S), padding crops the result, and out_h and out_w include output_padding.
struct ConvTranspose2d : Conv2d {
  explicit ConvTranspose2d(const Fields& fields);
  void describe(Features& features, Index units) const override;
};

// One axis, along which tap t carries input i to output i * stride + t * dilation - before.
//
// Taps that are `tap_step` apart reach the same outputs, and form a phase. A phase is an ordinary
// convolution of stride 1: at position q, its tap j reads input q - j * gap.
struct TransposedAxis {
  Index size, taps, stride, dilation, before, outputs;
  Index tap_step = stride / std::gcd(stride, dilation), gap = dilation / std::gcd(stride, dilation);

  static TransposedAxis down(const Conv2d& p) { return {p.h, p.r, p.stride_h, p.dilation_h, p.pad_top, p.out_h}; }
  static TransposedAxis across(const Conv2d& p) { return {p.w, p.s, p.stride_w, p.dilation_w, p.pad_left, p.out_w}; }

  // A phase has the number of its first tap. Phase 0 has the most taps.
  Index phases() const { return std::min(taps, tap_step); }
  Index taps_of(Index phase) const { return ceil_div(taps - phase, tap_step); }
  // It may lie outside the result.
  Index output(Index position, Index phase) const { return position * stride + phase * dilation - before; }
};

// The most products that are summed into one output.
inline Index transposed_depth(const Conv2d& p) {
  return p.group_c() * TransposedAxis::down(p).taps_of(0) * TransposedAxis::across(p).taps_of(0);
}

}  // namespace kp
