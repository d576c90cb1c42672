// Filters as panels of B: output channels across, one after another in memory.
#pragma once

#include "core/balance.h"
#include "core/conv.h"
#include "core/pack.h"
#include "core/paired.h"

namespace kp::KP_ISA {

template <class T>
class Filters {
 public:
  // Up to `most_width` output channels of one group.
  struct Columns {
    Index group, first, width;
    Index pitch;  // The width in whole vectors.
    Index offset;
  };

  // A panel has `rows` rows for each of its group's input channels. For every channel,
  // place(panel, pitch, channel, taps) writes them, given its R*S rows of `pitch` weights.
  // With a paired product, the panels are kept only as it packs them.
  template <class Place>
  Filters(const ConvSetup<T>& setup, Index rows, const Place& place, const std::optional<PairedProduct>& paired,
          Index most_width = kNR<T>) {
    if (paired) most_width = paired->panel_width();
    const Index channels = setup.group_c();
    Index size = 0;
    for (Index group = 0; group < setup.groups; ++group) {
      const Range outputs{group * setup.group_k(), (group + 1) * setup.group_k()};
      for (const Range part : Blocks(outputs, most_width, kLanes<T>)) {
        const Index pitch = round_up(part.size(), kLanes<T>);
        panels_.push_back({group, part.begin, part.size(), pitch, size});
        size += rows * channels * pitch;
      }
    }
    if constexpr (std::is_same_v<T, float>)
      if (paired) {
        pairs_ = setup.weights->template get<Pair>(paired->size(), [&](Pair* to) {
          const auto panels = allocate<float>(size);
          fill(panels.get(), size, setup, place, most_width);
          paired->pack_b(to, panels.get(), setup.threads);
        });
        return;
      }
    data_ = setup.weights->template get<T>(size, [&](T* to) { fill(to, size, setup, place, most_width); });
  }

  Index count() const { return Index(panels_.size()); }
  const Columns& operator[](Index panel) const { return panels_[panel]; }
  const Pair* pairs() const { return pairs_; }
  const T* row(const Columns& panel, Index index) const {
    return data_ + panel.offset + index * panel.pitch;
  }

 private:
  template <class Place>
  void fill(T* to, Index size, const ConvSetup<T>& setup, const Place& place, Index most_width) const {
    const Index channels = setup.group_c(), taps = setup.taps();
    const int threads = threads_for(8.0 * size, setup.threads);
    const Blocks slices({0, channels}, kLanes<T>);
    const Index room = kLanes<T> * taps * most_width;
    const auto transposed = allocate<T>(threads * room);
    parallel(threads, [&](int thread) {
      T* mine = transposed.get() + thread * room;
      const Range tasks = share({0, count() * slices.count()}, threads, thread);
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Columns& panel = panels_[task / slices.count()];
        const Range slice = slices[task % slices.count()];
        const Operand<T> source{setup.filters, channels * taps, true};
        pack(mine, panel.pitch, source.at(slice.begin * taps, panel.first), slice.size() * taps,
             panel.width, true);
        for (Index c = slice.begin; c < slice.end; ++c)
          place(to + panel.offset, panel.pitch, c,
                mine + (c - slice.begin) * taps * panel.pitch);
      }
    });
  }

  std::vector<Columns> panels_;
  const T* data_ = nullptr;
  const Pair* pairs_ = nullptr;
};

}  // namespace kp::KP_ISA
