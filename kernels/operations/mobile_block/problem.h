// The block of a mobile network, as problem.py defines it.
#pragma once

#include "kernels/native/problem.h"

namespace kp {

struct MobileBlock : Problem {
  Index n, c, h, w, hidden, outputs, window, stride, pad_before, pad_after;
  Index out_h, out_w;
  bool expands;
  std::string_view between;  // The activation of each layer but the last.

  explicit MobileBlock(const Fields& fields);
  void describe(Features& features, Index units) const override;

  bool projects() const { return outputs > 0; }
  Index result_channels() const { return projects() ? outputs : hidden; }
};

}  // namespace kp
