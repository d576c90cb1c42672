// Products of float32 operands that are packed into pairs of 16-bit numbers, which halves both the
// multiplications and the weights' memory. Results leave through the usual float32 Output.
//
// With bfloat16, the operands must be such values already, and only their form changes.
//
// With int16, they are rounded:
//  - Each row of B is divided by its norm, and each column of A is multiplied by it. After this
//    equalising, a channel is large only if it matters to the result.
//  - Over each slice of the depth, each row of A and each column of B is scaled to a fixed norm.
//    The two norms multiply to under 2^31, so by Cauchy-Schwarz no sum, whole or partial, overflows.
//  - A tile's sums are multiplied by the two scales as they leave the registers. A row that holds
//    a NaN or an infinity has a scale of NaN.
#pragma once

#include "core/dots.h"
#include "core/microkernel.h"

namespace kp::KP_ISA {

// A row of A is `segments` runs of `length` values. A slice is the same part of some of them.
struct Slice {
  Range segments, part;

  Index depth() const { return segments.size() * part.size(); }
};

inline std::vector<Slice> slices_of(Index segments, Index length, Index most, Index grain = 1) {
  std::vector<Slice> slices;
  for (const Range some : Blocks({0, segments}, std::max<Index>(1, most / length)))
    for (const Range part : Blocks({0, length}, most, grain)) slices.push_back({some, part});
  return slices;
}

// The deepest slice. With it, int16 meets float16's default error budget.
constexpr Index kPairedSlice = 448;

// Rows of A: through a table with `step` pointers for each segment, or else `step` apart.
struct FloatRows {
  const float* data;
  Index step;
  const float* const* table = nullptr;

  KP_INLINE const float* row(Index segment, Index i) const { return table ? table[segment * step + i] : data + i * step; }
};

// The sizes of a product. Several matrices B, as in Winograd's algorithm, are equalised together.
struct PairedShape {
  Index segments, length, columns;
  Index matrices = 1, slice_depth = kPairedSlice;
  bool measured = false;  // Rows come as MeasuredRows, and their norms are kept apart from them.
};

// One slice of rows of A, which whoever computed them has already equalised and squared.
struct MeasuredRows {
  static constexpr Index kMostDepth = 256, kPitch = kMostDepth + kLanes<float>;

  float* values;        // kPitch apart.
  Vec<float>* squares;  // A row's sum, lane by lane. There is room for a whole number of vectors of rows.
};

// Where the norm of each slice of each packed row is.
struct Norms {
  const Pair* data;
  Index row_step, slice_step;
};

class PairedProduct {
 public:
  PairedProduct(Precision precision, PairedShape shape, unsigned capabilities);

  // Of packed B, and of one packed row of A.
  Index size() const;
  Index row_size() const { return row_size_; }
  Index panel_width() const { return panel_width_; }

  // B comes in float32 panels, one after another. Each is [matrix][depth][pitch].
  void pack_b(Pair* to, const float* panels, int threads) const;
  void pack_rows(Pair* to, Index pitch, const FloatRows& rows, Index count, const Pair* b) const;

  // For a measured shape. The norms of the rows are written in whole vectors.
  Index slices() const { return slices_.size(); }
  Range channels_of(Index slice) const { return slices_[slice].part; }
  static const float* equalisers(const Pair* b) { return reinterpret_cast<const float*>(b); }
  void pack_measured(Pair* to, Index pitch, Pair* norms, const MeasuredRows& rows, Index count, Index slice) const;

  // `count` packed rows times one panel of one matrix. Only a measured shape needs `norms`.
  void multiply(Index count, const StridedRows<Pair>& rows, const Pair* b, Index panel, Index matrix, const Output<float>& output,
                const Norms& norms = {}) const;

  // A packed slice is its pairs, and then its scale.
  struct PackedSlice : Slice {
    Index pairs, in_row, in_panel;
  };
  struct Scales;
  using Multiply = void (*)(Index, const StridedRows<Pair>&, const Panel<Pair>&, const Scales&, Ahead);

 private:
  Index depth() const { return shape_.segments * shape_.length; }
  Index offset_of(Range columns, Index matrix) const;
  void find_equalisers(float* to, Range rows, const float* panels) const;
  void pack_panel_slice(Pair* to, const float* from, Index pitch, const PackedSlice&, const float* inverses) const;

  Precision precision_;
  PairedShape shape_;
  Index panel_width_;
  std::vector<Range> panels_;
  std::vector<PackedSlice> slices_;
  Index row_size_ = 0, panel_rows_ = 0;
  Multiply multiply_;
};

// Empty at full precision.
inline std::optional<PairedProduct> paired_product(Precision precision, PairedShape shape, unsigned capabilities) {
  if (precision == Precision::full) return {};
  return PairedProduct(precision, shape, capabilities);
}

// What the kernels that use it say of themselves.

Reason refuses_pairs(Precision, const Machine&);
bool has_vnni(Index vector_bytes, unsigned capabilities);

// The cost of a step over two terms, against one over a float32 term.
double pair_step(Precision, const Machine&);

// The relative error that rounding to int16 adds to slices of this depth, if the terms are varied
// and if they are equal.
double varied_int16_error(double depth);
double equal_int16_error(double depth);

// All the error of a plain product, whose operands have this precision.
double paired_error(Precision, Dtype, Index depth);

// The most columns in a panel.
Index panel_width(Precision, const Machine&);

// The most bytes of a packed row of A, or of a packed column of B.
double paired_bytes(const Machine&, const PairedShape&);

// To multiply packed rows by all the columns, and to pack one row.
double paired_cycles(Precision, const Machine&, double rows, const PairedShape&);
double pairing_cycles(Precision, const Machine&, const PairedShape&);

}  // namespace kp::KP_ISA
