// Products with a B that is packed whole beforehand: a constant, or one that a batch shares.
#pragma once

#include "core/balance.h"
#include "core/matmul.h"

namespace kp::KP_ISA {

template <class T>
class Prepacked {
  static constexpr Index kBlockBytes = 384 << 10;

 public:
  explicit Prepacked(const MatmulSetup<T>& setup)
      : g(setup), panels_({0, g.n}, kNR<T>, kLanes<T>), pitch_(odd_pitch<T>(g.k)) {
    // A block of A stays in L2 while the panels pass by, each fetched during the one before.
    const Index most = std::clamp<Index>(kBlockBytes / (g.k * sizeof(T)) / kMR, 8, kMC / kMR) * kMR;
    grid_ = Grid::over(g.batch * ceil_div(g.m, kMR), panels_.count(), g.threads, g.n > g.batch * g.m);
    blocks_ = ceil_div(g.m, most);
    if (g.batch < 4 * grid_.down) blocks_ = std::min(round_up(blocks_, grid_.down), ceil_div(g.m, kMR));
    room_ = g.trans_a * std::min(g.m, most) * pitch_;
  }

  Index size() const { return g.k * round_up(g.n, kLanes<T>); }
  Index workspace() const { return g.threads * room_ * sizeof(T); }

  void fill(T* to, const Matrices<T>& b, Index count) const {
    balanced(g.threads, count * panels_.count(), 1, [&](int, Range tasks) {
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Index i = task / panels_.count();
        const Range columns = panels_[task % panels_.count()];
        pack(to + i * size() + columns.begin * g.k, round_up(columns.size(), kLanes<T>),
             b[i].at(0, columns.begin), g.k, columns.size(), true);
      }
    });
  }

  void run(Index batch, const Matrices<T>& a, const T* packed, Index packed_step, T* c,
           std::byte* scratch) const {
    const Blocks slices({0, g.k}, kKC<T>);
    balanced(grid_, {batch * blocks_, 1, 1, 1}, panels_.count(), [&](int thread, Cell cell) {
      const Index i = cell.rows.begin / blocks_;
      const Range rows = share({0, g.m}, blocks_, cell.rows.begin % blocks_, kMR), columns = panels_[cell.panel];
      Operand<T> block = a[i].at(rows.begin, 0);
      if (a.transposed) {
        T* room = reinterpret_cast<T*>(scratch) + thread * room_;
        if (cell.fresh) pack(room, pitch_, block, rows.size(), g.k, true);
        block = {room, pitch_};
      }
      const Output<T> corner = g.output(c, i).at(rows.begin, columns.begin);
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
  MatmulSetup<T> g;
  Blocks panels_;
  Grid grid_;
  Index pitch_, blocks_, room_;
};

}  // namespace kp::KP_ISA
