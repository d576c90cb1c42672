// One thread's blocked product, in Goto's order: MC x KC of A stays in L2 while the panels of
// KC x NC of B pass by, each fetched during the one before.
#pragma once

#include "core/matmul.h"

namespace kp::KP_ISA {

template <class T>
struct Blocking {
  static constexpr Index kKC = 2048 / sizeof(T), kMC = 24 * kMR, kNC = 2048;
};

// All of B as panels, by slice of the depth, then by column: the order in which they are used.
template <class T>
class PackedB : Blocking<T> {
 public:
  PackedB(Index k, Index n) : k_(k), n_(n) {}

  Index size() const { return k_ * round_up(n_, kLanes<T>); }
  Index offset(Range depth, Index column) const {
    return depth.begin * round_up(n_, kLanes<T>) + column * depth.size();
  }

  // Packs part `part` of `parts` of the panels.
  void fill(T* to, const Operand<T>& b, int parts, int part) const {
    const Range columns = share({0, n_}, parts, part, kNR<T>);
    for (const Range depth : Blocks({0, k_}, this->kKC))
      for (Index j = columns.begin; j < columns.end; j += kNR<T>) {
        const Index width = std::min<Index>(kNR<T>, n_ - j);
        pack(to + offset(depth, j), round_up(width, kLanes<T>), b.at(depth.begin, j), depth.size(),
             width, true);
      }
  }

 private:
  Index k_, n_;
};

template <class T>
class Blocked : Blocking<T> {
  using Blocking<T>::kKC, Blocking<T>::kMC, Blocking<T>::kNC;

 public:
  // For products of at most this size.
  Blocked(Index m, Index n, Index k, bool packs_b = true) {
    const Index kc = std::min(k, kKC);
    // With one block of A, each panel is used once, and they can all take the same place.
    const Index nc = std::min<Index>(round_up(n, kLanes<T>), m > kMC ? kNC : kNR<T>);
    a_ = layout_.add<T>(std::min(m, kMC) * odd_pitch<T>(kc));
    b_ = layout_.add<T>(packs_b ? kc * nc : 0);
  }

  Index workspace() const { return layout_.bytes(); }

  template <class Sink>
  void run(Index m, Index n, Index k, const Operand<T>& a, const Operand<T>& b, const Sink& sink,
           std::byte* scratch) const {
    T* room = b_.in(scratch);
    loop(m, {0, n}, k, a, sink, scratch, [&](Range depth, Index first, Index j, Index width, bool fresh) {
      T* panel = room + (m > kMC ? (j - first) * depth.size() : 0);
      if (fresh) pack(panel, round_up(width, kLanes<T>), b.at(depth.begin, j), depth.size(), width, true);
      return std::pair<const T*, bool>(panel, !fresh);
    });
  }

  // `columns` begins at a multiple of NR; the sink begins at column 0.
  void run(Index m, Range columns, Index k, const Operand<T>& a, const PackedB<T>& layout,
           const T* packed, const Output<T>& sink, std::byte* scratch) const {
    loop(m, columns, k, a, sink, scratch, [&](Range depth, Index, Index j, Index, bool) {
      return std::pair<const T*, bool>(packed + layout.offset(depth, j), true);
    });
  }

 private:
  // panel_at gives a panel, and whether the next one already follows it in memory.
  template <class Sink, class PanelAt>
  void loop(Index m, Range all_columns, Index k, const Operand<T>& a, const Sink& sink,
            std::byte* scratch, const PanelAt& panel_at) const {
    for (const Range columns : Blocks(all_columns, kNC, kNR<T>))
      for (const Range depth : Blocks({0, k}, kKC))
        for (const Range rows : Blocks({0, m}, kMC, kMR)) {
          const StridedRows<T> block = rows_of(a.at(rows.begin, depth.begin), rows.size(),
                                               depth.size(), columns.size(), a_.in(scratch));
          const Sink slice = sink.slice(depth.begin == 0, depth.end == k);
          for (Index j = columns.begin; j < columns.end; j += kNR<T>) {
            const Index width = std::min<Index>(kNR<T>, columns.end - j);
            const auto [panel, followed] = panel_at(depth, columns.begin, j, width, rows.begin == 0);
            const Index size = depth.size() * kNR<T>;
            multiply(rows.size(), block, Panel<T>{panel, depth.size(), width},
                     slice.at(rows.begin, j), Ahead{panel + size, followed * size * Index(sizeof(T))});
          }
        }
  }

  // A is read in place unless a copy is needed, or is reused often and spares cache conflicts.
  static StridedRows<T> rows_of(const Operand<T>& a, Index rows, Index depth, Index columns, T* room) {
    const bool conflicts = a.step * sizeof(T) % 4096 == 0 && columns > 4 * kNR<T>;
    if (!a.transposed && !a.others && !conflicts) return {a.data, a.step};
    pack(room, odd_pitch<T>(depth), a, rows, depth, true);
    return {room, odd_pitch<T>(depth)};
  }

  Layout layout_;
  Slot<T> a_, b_;
};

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
