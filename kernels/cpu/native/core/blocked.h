// One thread's blocked product, in Goto's order: MC x KC of A stays in L2 while the panels of
// KC x NC of B pass by, each fetched during the one before.
#pragma once

#include "core/matmul.h"

namespace kp::KP_ISA {

constexpr Index kBlockedNC = 2048;

template <class T>
class Blocked {
 public:
  // For products of at most this size.
  Blocked(Index m, Index n, Index k) {
    const Index kc = std::min(k, kKC<T>);
    // With one block of A, each panel is used once, and they can all take the same place.
    const Index nc = std::min<Index>(round_up(n, kLanes<T>), m > kMC ? kBlockedNC : kNR<T>);
    a_ = layout_.add<T>(std::min(m, kMC) * odd_pitch<T>(kc));
    b_ = layout_.add<T>(kc * nc);
  }

  Index workspace() const { return layout_.bytes(); }

  void run(Index m, Index n, Index k, const Operand<T>& a, const Operand<T>& b, const Output<T>& c,
           std::byte* scratch) const {
    for (const Range columns : Blocks({0, n}, kBlockedNC, kNR<T>))
      for (const Range depth : Blocks({0, k}, kKC<T>))
        for (const Range rows : Blocks({0, m}, kMC, kMR)) {
          const StridedRows<T> block = rows_of(a.at(rows.begin, depth.begin), rows.size(),
                                               depth.size(), columns.size(), a_.in(scratch));
          const Output<T> slice = c.slice(depth.begin == 0, depth.end == k);
          const Index size = depth.size() * kNR<T>;
          const bool fresh = rows.begin == 0;
          for (Index j = columns.begin; j < columns.end; j += kNR<T>) {
            const Index width = std::min<Index>(kNR<T>, columns.end - j);
            T* panel = b_.in(scratch) + (m > kMC ? (j - columns.begin) * depth.size() : 0);
            if (fresh) pack(panel, round_up(width, kLanes<T>), b.at(depth.begin, j), depth.size(), width, true);
            multiply(rows.size(), block, Panel<T>{panel, depth.size(), width}, slice.at(rows.begin, j),
                     Ahead{panel + size, fresh ? 0 : size * Index(sizeof(T))});
          }
        }
  }

 private:
  // A is read in place unless a copy is needed, or is reused often and spares cache conflicts.
  static StridedRows<T> rows_of(const Operand<T>& a, Index rows, Index depth, Index columns, T* room) {
    const bool conflicts = a.step * sizeof(T) % 4096 == 0 && columns > 4 * kNR<T>;
    if (!a.transposed && !conflicts) return {a.data, a.step};
    pack(room, odd_pitch<T>(depth), a, rows, depth, true);
    return {room, odd_pitch<T>(depth)};
  }

  Layout layout_;
  Slot<T> a_, b_;
};

// The most bytes that one Blocked uses.
inline double blocked_scratch(const Matmul& p, const Machine& machine) {
  const Index kc = std::min(p.k, kSliceBytes / machine.itemsize);
  const Index nc = std::min(machine.padded(p.n), p.m > kMC ? kBlockedNC : machine.nr);
  return std::min(p.m, kMC) * machine.block_bytes(kc) + machine.block_bytes(kc * nc);
}

inline double blocked_cycles(const Matmul& p, const Machine& machine) {
  const double products = machine.product_cycles(std::max<Index>(p.m, 2), p.n, p.k, ceil_div(p.k * machine.itemsize, kSliceBytes));
  const double packing = (p.constant_b ? 0 : p.n * p.k * (p.trans_b ? 5 : 2)) + p.trans_a * p.m * p.k * 5;
  return p.batch * (products + packing / machine.lanes + 250);
}

// The grid that gives the busiest thread least to multiply and to pack.
template <class T>
Grid grid_for_product(Index m, Index n, int threads) {
  Grid best{threads, 1};
  double least = 1e300;
  for (int across = 1; across <= threads; ++across) {
    if (threads % across) continue;
    const double rows = ceil_div(m, threads / across);
    const double columns = std::min(n, ceil_div(ceil_div(n, kNR<T>), across) * kNR<T>);
    const double cost = rows * columns + 6 * rows + 12 * columns;
    if (cost < least) least = cost, best = {threads / across, across};
  }
  return best;
}

}  // namespace kp::KP_ISA
