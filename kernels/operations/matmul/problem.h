// A batch of matrix products, as problem.py defines it.
#pragma once

#include "kernels/native/problem.h"

namespace kp {

struct Matmul : Problem {
  Index batch, m, n, k;
  bool trans_a, trans_b, constant_b;

  explicit Matmul(const Fields& fields);
  void describe(Features& features, Index units) const override;

  Index largest_matrix() const { return std::max({m * k, k * n, m * n}); }
};

}  // namespace kp
