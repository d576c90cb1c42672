#include "core/team.h"

#include <atomic>

namespace kp::KP_ISA {
namespace {

constexpr Index kNC = 4096;

template <class T>
KP_INLINE void scatter(Tile<T, kMR, kNV>& tile, const Targets<T>& c, Index at, Index rows,
                       Index width, bool first) {
  if (rows == kMR && width == kNR<T>) {
    for (int t = 0; t < c.count; ++t) {
      const auto [data, sign, accumulate] = c.block[t];
      const Vec<T> factor = splat(sign);
      const bool add = accumulate || !first;
      tile.each_in_memory(data + at, c.step, Whole<T>{}, [&](T* to, auto, Vec<T>& sum) KP_LAMBDA {
        store(to, add ? load(to) + factor * sum : factor * sum);
      });
    }
    return;
  }
  T sums[kMR * kNR<T>];
  tile.write(sums, kNR<T>, Whole<T>{});
  for (int t = 0; t < c.count; ++t)
    for (Index i = 0; i < rows; ++i) {
      T* to = c.block[t].data + at + i * c.step;
      each_vector<T>(width, [&](Index j, auto part) KP_LAMBDA {
        const Vec<T> before = c.block[t].accumulate || !first ? part.load(to + j) : Vec<T>{};
        part.store(to + j, before + c.block[t].sign * load(sums + i * kNR<T> + j));
      });
    }
}

// Rows of A, padded to whole tiles, times a panel that is NR wide in memory.
template <class T>
__attribute__((noinline)) void multiply_panel(const T* a, Index pitch, Index rows, Panel<T> panel,
                                              const Targets<T>& c, Index at, bool first) {
  constexpr Index kLine = kCacheLine / sizeof(T);
  const Index depth = panel.depth, ahead_step = ceil_div(kNR<T> * sizeof(T), ceil_div(rows, kMR));
  const char* ahead = reinterpret_cast<const char*>(panel.data + depth * kNR<T>);
  // C comes from memory. Asking for it a row at a time keeps the miss queues from filling.
  const Index stretch = ceil_div(depth, (kMR + 2) * c.count);
  for (Index row = 0; row < rows; row += kMR, at += kMR * c.step) {
    Tile<T, kMR, kNV> tile;
    const T* lines[kMR];
    KP_UNROLL for (int i = 0; i < kMR; ++i) lines[i] = a + (row + i) * pitch;
    const T* b = panel.data;
    for (Index p = 0, turn = 0; p < depth; ++turn) {
      if (turn < kMR * c.count) {
        const T* wanted = c.block[turn / kMR].data + at + turn % kMR * c.step;
        KP_UNROLL for (Index j = 0; j < kNR<T>; j += kLine) prefetch_to_l2(wanted + j);
        prefetch_to_l2(wanted + kNR<T> - 1);
      }
      const Index end = std::min(depth, p + stretch);
      do {
        prefetch_to_l2(ahead);
        ahead += ahead_step;
        tile.step(lines, p, b, Whole<T>{});
        b += kNR<T>;
      } while (++p < end);
    }
    scatter(tile, c, at, std::min<Index>(kMR, rows - row), panel.width, first);
  }
}

}  // namespace

template <class T>
Team<T>::Team(Index m, Index n, Index k, int threads)
    : threads_(threads),
      a_room_(round_up(std::min(m, kMC), kMR) * odd_pitch<T>(std::min(k, kKC<T>))),
      a_(layout_.add<T>(threads * a_room_)),
      b_(layout_.add<T>(std::min(k, kKC<T>) * round_up(std::min(n, kNC), kNR<T>))) {}

// Either way round, memory is read in long runs.
template <class T>
void Team<T>::pack_b(T* to, const Operand<T>& b, Index depth, Index columns) const {
  parallel(threads_, [&](int thread) {
    const Range all_rows{0, depth}, all_columns{0, columns};
    const Range rows = b.transposed ? all_rows : share(all_rows, threads_, thread);
    const Range mine = b.transposed ? share(all_columns, threads_, thread, kNR<T>) : all_columns;
    for (const Range run : Blocks(rows, b.transposed ? depth : 4))
      for (Index j = mine.begin; j < mine.end; j += kNR<T>) {
        T* panel = to + j * depth + run.begin * kNR<T>;
        const Index width = std::min<Index>(kNR<T>, columns - j);
        if (width < kNR<T>) zero(panel, run.size() * kNR<T>);
        pack(panel, kNR<T>, b.at(run.begin, j), run.size(), width, true);
      }
  });
}

template <class T>
void Team<T>::run(Index m, Index n, Index k, const Operand<T>& a, const Operand<T>& b,
                  const Targets<T>& c, std::byte* scratch) const {
  T* packed = b_.in(scratch);
  const Index least = ceil_div(m, kMC);
  const Index across = std::max<Index>(1, threads_ / least);
  const Index down = across > 1 ? least : round_up(least, threads_);
  for (const Range columns : Blocks({0, n}, kNC, kNR<T>))
    for (const Range depth : Blocks({0, k}, kKC<T>)) {
      pack_b(packed, b.at(depth.begin, columns.begin), depth.size(), columns.size());
      std::atomic<Index> taken{0};
      parallel(threads_, [&](int thread) {
        T* block = a_.in(scratch) + thread * a_room_;
        const Index pitch = odd_pitch<T>(depth.size());
        for (Index task; (task = taken.fetch_add(1, std::memory_order_relaxed)) < down * across;) {
          const Range rows = share({0, m}, down, task / across, kMR);
          const Range mine = share(columns, across, task % across, kNR<T>);
          if (!rows.size() || !mine.size()) continue;
          pack(block, pitch, a.at(rows.begin, depth.begin), rows.size(), depth.size(), true);
          zero(block + rows.size() * pitch, (round_up(rows.size(), kMR) - rows.size()) * pitch);
          for (Index j = mine.begin; j < mine.end; j += kNR<T>) {
            const Panel<T> panel{packed + (j - columns.begin) * depth.size(), depth.size(),
                                 std::min<Index>(kNR<T>, mine.end - j)};
            multiply_panel(block, pitch, rows.size(), panel, c, rows.begin * c.step + j,
                           depth.begin == 0);
          }
        }
      });
    }
}

template <class T>
void Team<T>::run_fringes(Index m, Index n, Index k, Index done_m, Index done_n, Index done_k,
                          const Operand<T>& a, const Operand<T>& b, T* c, Index step,
                          std::byte* scratch) const {
  if (done_k < k)
    run(done_m, done_n, k - done_k, a.at(0, done_k), b.at(done_k, 0), Targets<T>::one(c, step, true),
        scratch);
  if (done_n < n)
    run(done_m, n - done_n, k, a, b.at(0, done_n), Targets<T>::one(c + done_n, step), scratch);
  if (done_m < m)
    run(m - done_m, n, k, a.at(done_m, 0), b, Targets<T>::one(c + done_m * step, step), scratch);
}

TeamKernel::TeamKernel(const char* family, const std::string& variant, Recursion recursion)
    : MatmulKernel(family, variant), recursion(recursion) {
  exact = !recursion.levels;
}

Reason TeamKernel::refuses(const Matmul& p, const Machine&) const {
  if (!recursion.levels || std::min({p.m, p.n, p.k}) >> recursion.levels) return {};
  return {"it needs m, n and k of at least %g", double(1 << recursion.levels)};
}

double TeamKernel::error_bound(const Matmul& p) const {
  // Sums of equal terms cancel little between the levels, so their error grows less.
  const double terms = packed_terms(p), levels = recursion.levels;
  return std::max(varied_sum_error(p.dtype, terms, std::pow(recursion.amplification, levels)),
                  equal_sum_error(p.dtype, terms * std::pow(1.35, levels)));
}

double TeamKernel::scratch(const Matmul& p, const Machine& machine) const {
  const Index kc = std::min(p.k, kSliceBytes / machine.itemsize);
  return machine.threads * round_up(std::min(p.m, kMC), kMR) * machine.block_bytes(kc) +
         machine.block_bytes(kc * round_up(std::min(p.n, kNC), machine.nr));
}

double TeamKernel::cycles(const Matmul& p, const Machine& machine) const {
  const int levels = recursion.levels;
  const Index m = p.m >> levels, n = p.n >> levels, k = p.k >> levels;
  const double slices = ceil_div(k * machine.itemsize, kSliceBytes);
  const double products = machine.product_cycles(round_up(m, kMR), round_up(n, machine.nr), k, slices);
  const double moved = (m * k + 2 * k * n + m * n) * machine.itemsize * std::pow(recursion.traffic, levels);
  // Small products are ruled out by far more than their time: they are not worth profiling.
  const double meetings = slices * machine.threads * 2e4 * std::pow(4, levels);
  return p.batch * std::pow(7, levels) * (products + machine.stream_cycles(moved, p.bytes) + meetings);
}

template class Team<float>;
template class Team<double>;

}  // namespace kp::KP_ISA
