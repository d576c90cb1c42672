// Work stealing. Cores rarely run at one speed: some are small, and some are shared. Each thread
// starts on its own share of the tasks, which keeps its data in its cache from call to call, and
// then helps its neighbours from the far end of theirs. Who runs a task never changes its result.
#pragma once

#include <alloca.h>

#include <atomic>
#include <new>

#include "core/partition.h"

namespace kp::KP_ISA {

class alignas(kCacheLine) TaskRun {
 public:
  explicit TaskRun(Range tasks) : ends_(std::uint64_t(tasks.end) << 32 | tasks.begin) {}

  // Returns -1 if none is left.
  Index take(bool last) {
    std::uint64_t ends = ends_.load(std::memory_order_relaxed);
    while (std::uint32_t(ends) < ends >> 32)
      if (ends_.compare_exchange_weak(ends, last ? ends - (1ull << 32) : ends + 1, std::memory_order_relaxed))
        return last ? (ends >> 32) - 1 : std::uint32_t(ends);
    return -1;
  }

 private:
  std::atomic<std::uint64_t> ends_;
};

// One thread's view of all the runs.
class Tasks {
 public:
  Tasks(TaskRun* runs, int threads, int neighbours, int thread)
      : runs_(runs), threads_(threads), neighbours_(neighbours), thread_(thread) {}

  bool next(Index& task) {
    for (; helped_ <= neighbours_; ++helped_)
      if ((task = runs_[(thread_ + helped_) % threads_].take(helped_ > 0)) >= 0) return true;
    return false;
  }

 private:
  TaskRun* runs_;
  int threads_, neighbours_, thread_, helped_ = 0;
};

// Calls body(thread, tasks) on each thread. There are fewer than 2^32 tasks.
template <class Body>
void with_tasks(int threads, Index count, const Body& body) {
  std::size_t bytes = (threads + 1) * sizeof(TaskRun);
  void* memory = alloca(bytes);
  auto* runs = static_cast<TaskRun*>(std::align(kCacheLine, threads * sizeof(TaskRun), memory, bytes));
  for (int t = 0; t < threads; ++t) new (runs + t) TaskRun(share({0, count}, threads, t));
  const int neighbours = threads == 1 ? 0 : std::min(threads - 1, current_pool().neighbours);
  parallel(threads, [&](int thread) { body(thread, Tasks(runs, threads, neighbours, thread)); });
}

// Calls body(thread, piece) for pieces of [0, count) that begin at multiples of `grain`.
template <class Body>
void balanced(int threads, Index count, Index grain, const Body& body) {
  const Index pieces = threads == 1 ? 1 : std::min<Index>(16 * threads, ceil_div(count, grain));
  with_tasks(threads, pieces, [&](int thread, Tasks tasks) {
    for (Index task; tasks.next(task);) body(thread, share({0, count}, pieces, task, grain));
  });
}

// A block of rows, to multiply by one panel.
struct Cell {
  Range rows;
  Index panel;
  bool fresh;  // The thread's previous cell had other rows.
};

// How rows are cut: first among threads, then into blocks of at most `most`.
struct RowCuts {
  Index count, thread_grain, most, block_grain;
};

// Calls body(thread, cell) for every block and panel; for each thread, a block's panels in turn.
template <class Body>
void balanced(Grid grid, RowCuts cuts, Index panels, const Body& body) {
  const Index blocks = ceil_div(grid.rows(cuts.count, 0, cuts.thread_grain).size(), cuts.most);
  const Index across = grid.columns(panels, 0).size();
  with_tasks(grid.size(), grid.size() * blocks * across, [&](int thread, Tasks tasks) {
    Index previous = -1;
    for (Index task; tasks.next(task);) {
      const int owner = int(task / (blocks * across));
      const Range mine = grid.rows(cuts.count, owner, cuts.thread_grain);
      const Range rows = share(mine, blocks, task / across % blocks, cuts.block_grain);
      const Range columns = grid.columns(panels, owner);
      if (rows.size() && task % across < columns.size())
        body(thread, Cell{rows, columns.begin + task % across, std::exchange(previous, rows.begin) != rows.begin});
    }
  });
}

}  // namespace kp::KP_ISA
