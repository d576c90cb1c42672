// A 2-D convolution, as problem.py defines it.
#pragma once

#include "kernels/native/problem.h"

namespace kp {

struct Conv2d : Problem {
  Index n, c, h, w, k, r, s;
  Index out_h, out_w;  // Before pooling.
  Index stride_h, stride_w, pad_top, pad_bottom, pad_left, pad_right, dilation_h, dilation_w, groups;
  bool channels_last, max_pool;

  explicit Conv2d(const Fields& fields);
  void describe(Features& features, Index units) const override;

  Index group_c() const { return c / groups; }
  Index group_k() const { return k / groups; }
  Index taps() const { return r * s; }
  Index depth() const { return group_c() * taps(); }
  // These are of one image.
  Index pixels() const { return out_h * out_w; }
  Index input_size() const { return c * h * w; }
  Index output_size() const { return k * (max_pool ? out_h / 2 * (out_w / 2) : pixels()); }

 protected:
  Conv2d() = default;  // For ConvTranspose2d, which has the same sizes.
};

}  // namespace kp
