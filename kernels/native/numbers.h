// The element types, and how far their sums may stray from exact arithmetic.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <initializer_list>
#include <string_view>

namespace kp {

using Index = std::ptrdiff_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

enum class Dtype { float32, float64, float16, bfloat16 };

struct DtypeTraits {
  const char* name;
  int bytes;
  Dtype accumulator;  // The type in which its sums are kept.
  double unit_roundoff;
  double default_max_error;
};

// In the order of Dtype.
inline constexpr DtypeTraits kDtypes[] = {
    {"float32", 4, Dtype::float32, 0x1p-24, 2e-5},
    {"float64", 8, Dtype::float64, 0x1p-53, 1e-12},
    {"float16", 2, Dtype::float32, 0x1p-11, 1e-3},
    {"bfloat16", 2, Dtype::float32, 0x1p-8, 8e-3},
};

constexpr const DtypeTraits& traits(Dtype dtype) { return kDtypes[int(dtype)]; }

// Throws std::invalid_argument if no type has that name.
Dtype dtype_named(std::string_view name);

class DtypeSet {
 public:
  constexpr DtypeSet(std::initializer_list<Dtype> dtypes = {}) {
    for (const Dtype dtype : dtypes) add(dtype);
  }
  constexpr void add(Dtype dtype) { bits_ |= 1u << int(dtype); }
  constexpr bool has(Dtype dtype) const { return bits_ >> int(dtype) & 1; }

 private:
  unsigned bits_ = 0;
};

constexpr DtypeSet kSummedInFloat32 = {Dtype::float32, Dtype::float16, Dtype::bfloat16};
constexpr DtypeSet kFloatingPoint = {Dtype::float32, Dtype::float64, Dtype::float16, Dtype::bfloat16};

// The functions below bound the relative L2 error of results that are rounded to `dtype` at the end.

// A running sum of `terms` varied products, whose rounding errors add as a random walk. The factor
// leaves a margin over random data.
inline double varied_sum_error(Dtype dtype, double terms, double amplification = 1) {
  const double walk = 0.45 * std::sqrt(terms + 16) * amplification;
  return traits(traits(dtype).accumulator).unit_roundoff * walk + 0.6 * traits(dtype).unit_roundoff;
}

// A running sum of equal products. Every addition may round the same way, so the error grows in
// proportion to their number.
inline double equal_sum_error(Dtype dtype, double terms) {
  return traits(traits(dtype).accumulator).unit_roundoff * 0.3 * terms + traits(dtype).unit_roundoff;
}

// A running sum of either kind.
inline double sum_error(Dtype dtype, double terms) {
  return std::max(varied_sum_error(dtype, terms), equal_sum_error(dtype, terms));
}

// The longest run of additions in a sum whose slices each start from zero, and are then added up.
// Slices are cut evenly, so there may be twice as many as their limit suggests.
inline double sliced_terms(double depth, double slice_depth) {
  return std::min(depth, slice_depth) + 2 * depth / slice_depth;
}

}  // namespace kp
