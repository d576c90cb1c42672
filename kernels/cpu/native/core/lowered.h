// A convolution as a product: a row of A for each output pixel, filters as B.
// Implicit GEMM, im2win and im2col differ only in how they find or build those rows.
#pragma once

#include "core/filters.h"

namespace kp::KP_ISA {

struct LoweredTuning {
  Index block;  // Pixels.
  enum { by_pixels, by_channels } split;

  std::string name() const { return "b" + std::to_string(block) + (split == by_channels ? ".channels" : ".pixels"); }
};

constexpr Index kLoweredSlice = 512;  // Of the depth. Each slice's sum starts from zero.

// A filter over the colours of a raw image takes differences of nearly equal values, and the whole
// network magnifies its error. Shallower slices are rounded more finely, and cost such a layer little.
inline PairedShape paired_shape(const Conv2d& p, Index segments) {
  const bool reads_an_image = p.c <= 4 && p.depth() <= 4096;
  return {segments, p.depth() / segments, p.k, 1, reads_an_image ? 160 : kPairedSlice};
}

// Lowering provides:
//   kChannelsLast      the layout of input and result
//   segments, length   a row is `segments` runs of `length` values
//   padding()          the table entry that stands for a run of zeros, or null
//   room(pixels)       the elements of scratch that it needs for a block
//   tap_order(r, s)    the position of a filter tap along a row, in units of a group's channels
//   lower(x, pixels, table, pitch, room)   fills table[segment * pitch + pixel - pixels.begin]
template <class T, class Lowering>
class Lowered final : public ConvAlgorithm<T> {
 public:
  static constexpr bool kChannelsLast = Lowering::kChannelsLast;

  Lowered(const ConvSetup<T>& setup, LoweredTuning tuning)
      : setup_(setup),
        lowering_(setup),
        paired_(paired_product(setup.precision, paired_shape(setup, lowering_.segments), setup.capabilities)),
        filters_(setup, setup.taps(),
                 [&](T* panel, Index pitch, Index c, const T* taps) {
                   for (Index r = 0; r < setup.r; ++r)
                     for (Index s = 0; s < setup.s; ++s, taps += pitch)
                       copy(panel + (lowering_.tap_order(r, s) * setup.group_c() + c) * pitch, taps,
                            pitch);
                 }, paired_),
        block_(std::min<Index>(tuning.block, round_up(setup.n * setup.pixels(), kMR))),
        grid_(Grid::over(ceil_div(setup.n * setup.pixels(), kMR), filters_.count(), setup.threads,
                         tuning.split == tuning.by_channels)),
        table_(layout_.add<const T*>(lowering_.segments * block_)),
        room_(layout_.add<T>(lowering_.room(block_))),
        turned_(layout_.add<T>(kChannelsLast ? 0 : block_ * kNR<T>)),
        pair_pitch_(paired_ ? odd_pitch<Pair>(paired_->row_size()) : 0),
        pairs_(layout_.add<Pair>(block_ * pair_pitch_)),
        slices_(slices_of(lowering_.segments, lowering_.length, kLoweredSlice)) {}

  Index workspace() const override { return grid_.size() * layout_.bytes(); }

  void run(Index images, const T* x, const T* residual, T* y, std::byte* scratch) const override {
    balanced(grid_, {images * setup_.pixels(), 1, block_, 1}, filters_.count(), [&](int thread, Cell cell) {
      std::byte* mine = scratch + thread * layout_.bytes();
      if (cell.fresh) lowering_.lower(x, cell.rows, table_.in(mine), block_, room_.in(mine));
      const auto& panel = filters_[cell.panel];
      const Output<T> whole{y, setup_.k, setup_.biases, kChannelsLast ? residual : nullptr, setup_.activation};
      Output<T> corner = whole.at(cell.rows.begin, panel.first);
      if constexpr (kChannelsLast && std::is_same_v<T, float>)
        if (paired_) {
          if (cell.fresh)
            paired_->pack_rows(pairs_.in(mine), pair_pitch_, {nullptr, block_, table_.in(mine)}, cell.rows.size(), filters_.pairs());
          const Ahead next = cell.panel + 1 == filters_.count() ? input_after(x, images, cell.rows) : Ahead{};
          return paired_->multiply(cell.rows.size(), {pairs_.in(mine), pair_pitch_, next}, filters_.pairs(), cell.panel, 0, corner);
        }
      if constexpr (kChannelsLast) return multiply_panel(table_.in(mine), cell.rows, panel, corner);
      // The block is summed channels-last in scratch, and turned on its way out.
      T* turned = corner.c = turned_.in(mine);
      corner.step = kNR<T>, corner.cached = true, corner.accumulate = residual;
      const Index plane = setup_.pixels();
      const auto each_image = [&](const auto& body) {
        for (Index pixel = cell.rows.begin, count; pixel < cell.rows.end; pixel += count) {
          count = std::min(cell.rows.end - pixel, plane - pixel % plane);
          body(turned + (pixel - cell.rows.begin) * kNR<T>, (pixel / plane * setup_.k + panel.first) * plane + pixel % plane, count);
        }
      };
      if (residual)
        each_image([&](T* block, Index at, Index count) {
          pack(block, kNR<T>, Operand<T>{residual + at, plane, true}, count, panel.width, false);
        });
      multiply_panel(table_.in(mine), cell.rows, panel, corner);
      each_image([&](T* block, Index at, Index count) {
        pack(y + at, plane, Operand<T>{block, kNR<T>, true}, panel.width, count, false);
      });
    });
  }

 private:
  // Rounding a block would wait for its input, so the product before it fetches that.
  Ahead input_after(const T* x, Index images, Range pixels) const {
    if (setup_.h != setup_.out_h || setup_.w != setup_.out_w) return {};
    const Index count = std::min(pixels.size(), images * setup_.pixels() - pixels.end);
    return {x + pixels.end * setup_.c, count * setup_.c * Index(sizeof(T))};
  }

  void multiply_panel(const T* const* table, Range pixels, const typename Filters<T>::Columns& panel,
                      const Output<T>& corner) const {
    for (const Slice& slice : slices_) {
      const auto [segments, part] = slice;
      const IndirectRows<T> rows{table + segments.begin * block_, block_, segments.size(),
                                 panel.group * setup_.group_c() + part.begin, lowering_.padding()};
      const T* b = filters_.row(panel, segments.begin * lowering_.length + part.begin);
      const Index size = segments.size() * part.size() * panel.pitch;
      multiply(pixels.size(), rows, Panel<T>{b, part.size(), panel.width},
               corner.slice(&slice == &slices_.front(), &slice == &slices_.back()),
               Ahead{b + size, size * Index(sizeof(T))});
    }
  }

  ConvSetup<T> setup_;
  Lowering lowering_;
  std::optional<PairedProduct> paired_;
  Filters<T> filters_;
  Index block_;
  Grid grid_;
  Layout layout_;
  Slot<const T*> table_;
  Slot<T> room_, turned_;
  Index pair_pitch_;
  Slot<Pair> pairs_;
  std::vector<Slice> slices_;
};

// What the lowered kernels say alike of themselves.
class LoweredKernel : public ConvKernel {
 protected:
  LoweredKernel(const char* family, const std::string& variant, LoweredTuning tuning, Precision precision = Precision::full)
      : ConvKernel(family, variant + tuning.name(), kFloatingPoint), tuning(tuning) {
    packing = family + ("." + variant);
    set_precision(precision);
  }

  Reason refuses(const Conv2d& p, const Machine& machine) const override {
    return precision != Precision::full && p.groups > 1 ? "it needs groups=1" : refuses_pairs(precision, machine);
  }

  double error_bound(const Conv2d& p) const override {
    if (precision != Precision::full) return paired_error(precision, p.dtype, p.depth());
    return sum_error(p.dtype, sliced_terms(p.depth(), kLoweredSlice));
  }

  double block(const Conv2d& p) const { return std::min(tuning.block, round_up(p.n * p.pixels(), kMR)); }
  double table_bytes(const Conv2d& p, Index segments) const { return block(p) * segments * sizeof(void*); }

  // Of a block's rows, once they are packed into pairs.
  double pair_bytes(const Conv2d& p, const Machine& machine, Index segments) const {
    if (precision == Precision::full) return 0;
    return block(p) * (paired_bytes(machine, paired_shape(p, segments)) + machine.block_bytes(0));
  }

  // `lowering` is the cost of finding or building one pixel's row, of which `share` is multiplied.
  double lowered_cycles(const Conv2d& p, const Machine& machine, Index segments, double lowering,
                        double share = 1) const {
    const Index pixels = p.n * p.pixels();
    const Index across = tuning.split == tuning.by_channels ? std::min(machine.threads, ceil_div(p.k, machine.nr)) : 1;
    const Index down = machine.threads / across;
    const double passes = down * ceil_div(ceil_div(pixels, down), tuning.block);
    double products = p.groups * machine.product_cycles(pixels, p.group_k(), std::rint(share * p.depth()) + 2 * segments);
    double weights = packed_weights(p, machine) * machine.itemsize;
    if (precision != Precision::full) {
      const PairedShape shape = paired_shape(p, segments);
      const double rows = pair_bytes(p, machine, segments);
      products = paired_cycles(precision, machine, pixels, shape) + machine.stream_cycles(passes * across * rows, rows);
      lowering += pairing_cycles(precision, machine, shape);
      weights /= 2;
    }
    return overlapped(products, machine.weight_cycles(weights, passes, weights / across)) + lowering * across * pixels;
  }

  const LoweredTuning tuning;
};

}  // namespace kp::KP_ISA
