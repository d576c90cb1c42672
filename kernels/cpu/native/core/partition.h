// Divides work and scratch among threads.
#pragma once

#include "core/simd.h"
#include "kernels/cpu/native/machine.h"

namespace kp::KP_ISA {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Part `index` of `whole` in `parts` near-equal parts, which begin at multiples of `grain`.
inline Range share(Range whole, Index parts, Index index, Index grain = 1) {
  const Index units = ceil_div(whole.size(), grain), least = units / parts, longer = units % parts;
  const auto edge = [&](Index i) {
    return std::min(whole.end, whole.begin + (i * least + std::min(i, longer)) * grain);
  };
  return {edge(index), edge(index + 1)};
}

// `whole` in the fewest near-equal blocks of at most `most`, a multiple of `grain`.
class Blocks {
 public:
  Blocks(Range whole, Index most, Index grain = 1)
      : whole_(whole), grain_(grain), count_(ceil_div(whole.size(), most)) {}

  Index count() const { return count_; }
  Range operator[](Index index) const {
    return count_ == 1 ? whole_ : share(whole_, count_, index, grain_);
  }

  struct Iterator {
    const Blocks& blocks;
    Index index;
    Range operator*() const { return blocks[index]; }
    void operator++() { ++index; }
    bool operator!=(const Iterator& other) const { return index != other.index; }
  };
  Iterator begin() const { return {*this, 0}; }
  Iterator end() const { return {*this, count_}; }

 private:
  Range whole_;
  Index grain_, count_;
};

// All threads or one. A kernel's threads are already no more than it can use (cpu_kernel.h).
inline int threads_for(double flops, int threads) {
  constexpr double kWorthWaking = 16384.0 * kLanes<float>;
  return flops < kWorthWaking ? 1 : threads;
}

// For work that has no estimate: the team for which that work and their meeting take least time.
inline int team_for(double flops, int threads) {
  const double cycles = flops / (4 * kLanes<float>);
  if (cycles < kMeetingCycles * threads) return 1;
  return threads_for(flops, int(std::min<double>(threads, std::sqrt(cycles / kMeetingCycles))));
}

// Threads as a grid over the rows and the column panels of a result.
struct Grid {
  int down, across;

  // Splits the preferred axis as far as it divides evenly enough, and the other by what is left.
  static Grid over(Index rows, Index panels, int threads, bool prefer_panels) {
    Grid best{threads, 1};
    double least = 1e300;
    for (int across = 1; across <= threads; ++across) {
      if (threads % across) continue;
      const int down = threads / across;
      const double load = double(ceil_div(rows, down)) * ceil_div(panels, across) *
                          (1 + 0.3 * (1 - 1.0 / (prefer_panels ? down : across)));
      if (load < least) least = load, best = {down, across};
    }
    return best;
  }

  int size() const { return down * across; }
  Range rows(Index count, int thread, Index grain = 1) const {
    return share({0, count}, down, thread / across, grain);
  }
  Range columns(Index count, int thread, Index grain = 1) const {
    return share({0, count}, across, thread % across, grain);
  }
};

// Lays arrays out in a scratch block, each on its own cache lines.
class Layout {
 public:
  template <class T>
  struct Slot {
    Index offset;
    T* in(std::byte* scratch) const { return reinterpret_cast<T*>(scratch + offset); }
  };

  template <class T>
  Slot<T> add(Index count) {
    const Index offset = bytes_;
    bytes_ += round_up(count * Index(sizeof(T)), kCacheLine);
    return {offset};
  }
  Index bytes() const { return bytes_; }

 private:
  Index bytes_ = 0;
};

template <class T>
using Slot = Layout::Slot<T>;

// A row length of an odd number of cache lines, so that rows spread over the cache's sets.
template <class T>
constexpr Index odd_pitch(Index count) {
  constexpr Index line = kCacheLine / sizeof(T);
  return (ceil_div(count, line) | 1) * line;
}

}  // namespace kp::KP_ISA
