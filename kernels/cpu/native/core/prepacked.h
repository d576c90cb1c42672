// Products with a B that is packed whole beforehand: a constant, or one that a batch shares.
#pragma once

#include "core/balance.h"
#include "core/matmul.h"
#include "core/paired.h"

namespace kp::KP_ISA {

template <class T>
class Prepacked {
  static constexpr Index kBlockBytes = 384 << 10;

 public:
  explicit Prepacked(const MatmulSetup<T>& setup)
      : g(setup),
        paired_(paired_product(g.precision, {1, g.k, g.n}, g.capabilities)),
        panels_({0, g.n}, paired_ ? paired_->panel_width() : kNR<T>, kLanes<T>),
        pitch_(odd_pitch<T>(g.k)),
        pair_pitch_(paired_ ? odd_pitch<Pair>(paired_->row_size()) : 0) {
    // A block of A stays in L2 while the panels pass by, each fetched during the one before.
    const Index most = std::clamp<Index>(kBlockBytes / (paired_ ? pair_pitch_ * sizeof(Pair) : g.k * sizeof(T)) / kMR, 8, kMC / kMR) * kMR;
    grid_ = Grid::over(g.batch * ceil_div(g.m, kMR), panels_.count(), g.threads, g.n > g.batch * g.m);
    blocks_ = ceil_div(g.m, most);
    if (g.batch < 4 * grid_.down) blocks_ = std::min(round_up(blocks_, grid_.down), ceil_div(g.m, kMR));
    turned_ = layout_.add<T>(g.trans_a * std::min(g.m, most) * pitch_);
    pairs_ = layout_.add<Pair>(std::min(g.m, most) * pair_pitch_);
  }

  // The elements of one packed B. A Pair takes the place of a float.
  Index size() const { return paired_ ? paired_->size() : panels_size(); }
  Index workspace() const { return g.threads * layout_.bytes(); }
  // The elements that `fill` needs for its own use.
  Index fill_room() const { return paired_ ? panels_size() : 0; }

  void fill(T* to, const Matrices<T>& b, Index count, T* room) const {
    if constexpr (std::is_same_v<T, float>)
      if (paired_) {
        for (Index i = 0; i < count; ++i) {
          fill_panels(room, b.from(i), 1);
          paired_->pack_b(reinterpret_cast<Pair*>(to + i * size()), room, g.threads);
        }
        return;
      }
    fill_panels(to, b, count);
  }

  // A constant b, packed once for all the plans that share its weights.
  const T* constant() const {
    const Index count = g.constant.batch_step ? g.batch : 1;
    return g.weights->template get<T>(count * size(), [&](T* to) { fill(to, g.constant, count, allocate<T>(fill_room()).get()); });
  }

  void run(Index batch, const Matrices<T>& a, const T* packed, Index packed_step, T* c,
           std::byte* scratch, const T* residual = nullptr) const {
    const Blocks slices({0, g.k}, kKC<T>);
    balanced(grid_, {batch * blocks_, 1, 1, 1}, panels_.count(), [&](int thread, Cell cell) {
      const Index i = cell.rows.begin / blocks_;
      const Range rows = share({0, g.m}, blocks_, cell.rows.begin % blocks_, kMR), columns = panels_[cell.panel];
      std::byte* mine = scratch + thread * layout_.bytes();
      Operand<T> block = a[i].at(rows.begin, 0);
      if (a.transposed) {
        T* room = turned_.in(mine);
        if (cell.fresh) pack(room, pitch_, block, rows.size(), g.k, true);
        block = {room, pitch_};
      }
      const Output<T> corner = g.output(c, i, residual).at(rows.begin, columns.begin);
      if constexpr (std::is_same_v<T, float>)
        if (paired_) {
          const Pair* b = reinterpret_cast<const Pair*>(packed + i * packed_step);
          if (cell.fresh) paired_->pack_rows(pairs_.in(mine), pair_pitch_, {block.data, block.step}, rows.size(), b);
          // Rounding the next block would wait for its rows, so they are fetched meanwhile.
          const bool fetches = cell.panel + 1 == panels_.count() && !a.transposed && block.step == g.k;
          const Ahead next{block.data + rows.size() * g.k, fetches * std::min(rows.size(), g.m - rows.end) * g.k * Index(sizeof(T))};
          return paired_->multiply(rows.size(), {pairs_.in(mine), pair_pitch_, next}, b, cell.panel, 0, corner);
        }
      const T* b = packed + i * packed_step + columns.begin * g.k;
      for (const Range depth : slices) {
        const Index size = depth.size() * round_up(columns.size(), kLanes<T>);
        multiply(rows.size(), StridedRows<T>{block.data + depth.begin, block.step},
                 Panel<T>{b, depth.size(), columns.size()},
                 corner.slice(depth.begin == 0, depth.end == g.k), Ahead{b + size, size * Index(sizeof(T))});
        b += size;
      }
    });
  }

 private:
  Index panels_size() const { return g.k * round_up(g.n, kLanes<T>); }

  void fill_panels(T* to, const Matrices<T>& b, Index count) const {
    balanced(g.threads, count * panels_.count(), 1, [&](int, Range tasks) {
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Index i = task / panels_.count();
        const Range columns = panels_[task % panels_.count()];
        pack(to + i * panels_size() + columns.begin * g.k, round_up(columns.size(), kLanes<T>),
             b[i].at(0, columns.begin), g.k, columns.size(), true);
      }
    });
  }

  MatmulSetup<T> g;
  std::optional<PairedProduct> paired_;
  Blocks panels_;
  Grid grid_;
  Index pitch_, pair_pitch_, blocks_;
  Layout layout_;
  Slot<T> turned_;
  Slot<Pair> pairs_;
};

}  // namespace kp::KP_ISA
