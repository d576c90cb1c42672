// A sum of any length whose error does not grow with it, for the kernels of last resort.
#pragma once

#include "core/simd.h"

namespace kp::KP_ISA {

// They add up this many products plainly in float64, and hand that to a LongSum.
constexpr Index kPlainRun = 128;

// Keeps what each addition rounds away (Knuth's two-sum).
class LongSum {
 public:
  void add(double term) {
    const double total = high_ + term, taken = total - high_;
    low_ += (high_ - (total - taken)) + (term - taken);
    high_ = total;
  }
  // An infinity turns the correction into NaN, and needs none.
  double value() const { return std::isfinite(high_) ? high_ + low_ : high_; }

 private:
  double high_ = 0, low_ = 0;
};

inline double long_sum_error(Dtype dtype, Index terms) {
  return sum_error(Dtype::float64, std::min(terms, kPlainRun)) + traits(dtype).unit_roundoff;
}

}  // namespace kp::KP_ISA
