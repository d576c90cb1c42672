// A convolution as a product: a row of A for each output pixel, filters as B.
// Implicit GEMM, im2win and im2col differ only in how they find or build those rows.
#pragma once

#include "core/filters.h"

namespace kp::KP_ISA {

// tuning: {pixels in a block, 1 to split threads by output channels}
//
// Lowering provides:
//   kChannelsLast      the layout of input and result
//   segments, length   a row is `segments` runs of `length` values
//   padding()          the table entry that stands for a run of zeros, or null
//   room(pixels)       the elements of scratch that it needs for a block
//   tap_order(r, s)    the position of a filter tap along a row, in units of a group's channels
//   lower(x, pixels, table, pitch, room)   fills table[segment * pitch + pixel - pixels.begin]
template <class T, class Lowering>
class Lowered final : public Conv<T> {
  static constexpr Index kKC = 512;

 public:
  static constexpr bool kChannelsLast = Lowering::kChannelsLast;

  explicit Lowered(const ConvSetup<T>& setup)
      : setup_(setup),
        lowering_(setup),
        filters_(setup, setup.taps(),
                 [&](T* panel, Index pitch, Index c, const T* taps) {
                   for (Index r = 0; r < setup.r; ++r)
                     for (Index s = 0; s < setup.s; ++s, taps += pitch)
                       copy(panel + (lowering_.tap_order(r, s) * setup.group_c() + c) * pitch, taps,
                            pitch);
                 }),
        block_(std::min<Index>(setup.tuning.at(0), round_up(setup.n * setup.pixels(), kMR))),
        grid_(Grid::over(ceil_div(setup.n * setup.pixels(), kMR), filters_.count(), setup.threads,
                         setup.tuning.at(1))),
        table_(layout_.add<const T*>(lowering_.segments * block_)),
        room_(layout_.add<T>(lowering_.room(block_))),
        turned_(layout_.add<T>(kChannelsLast ? 0 : block_ * kNR<T>)) {
    const Index length = lowering_.length;
    for (const Range segments : Blocks({0, lowering_.segments}, std::max<Index>(1, kKC / length)))
      for (const Range part : Blocks({0, length}, kKC)) slices_.push_back({segments, part});
  }

  Index workspace() const override { return grid_.size() * layout_.bytes(); }

  void run(Index images, const T* x, const T* residual, T* y, std::byte* scratch) const override {
    balanced(grid_, {images * setup_.pixels(), 1, block_, 1}, filters_.count(), [&](int thread, Cell cell) {
      std::byte* mine = scratch + thread * layout_.bytes();
      if (cell.fresh) lowering_.lower(x, cell.rows, table_.in(mine), block_, room_.in(mine));
      const auto& panel = filters_[cell.panel];
      const Output<T> whole{y, setup_.k, setup_.biases, kChannelsLast ? residual : nullptr, setup_.activation};
      Output<T> corner = whole.at(cell.rows.begin, panel.first);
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
  struct Slice {
    Range segments, part;
  };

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
  Filters<T> filters_;
  Index block_;
  Grid grid_;
  Layout layout_;
  Slot<const T*> table_;
  Slot<T> room_, turned_;
  std::vector<Slice> slices_;
};

}  // namespace kp::KP_ISA
