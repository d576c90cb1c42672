#include "core/in_place.h"

namespace kp::KP_ISA {
namespace {

constexpr int most_rows(int vectors) { return vectors == 1 || 8 * vectors <= kRegisters * 3 / 4 ? 8 : kMR; }

template <class T, int MR, int NV, bool Ragged>
void multiply_in_place(const InPlace<T>& panel, Index row, Index count, Streams& streams) {
  const auto last = [&] {
    if constexpr (Ragged) return Part<T>(panel.width - (NV - 1) * kLanes<T>);
    else return Whole<T>{};
  }();
  const char *first = streams.at[0], *second = streams.at[1], *third = streams.at[2];
  const Index a_row = panel.a_row, a_column = panel.a_column, b_row = panel.b_row;
  for (; count; --count, row += MR) {
    Tile<T, MR, NV> tile;
    // A pointer to every row would leave no registers for the streams.
    constexpr int kHalf = (MR + 1) / 2;
    const T *upper = panel.a + row * a_row, *lower = upper + kHalf * a_row, *b = panel.b;
    Index left = panel.depth;
    do {
      const T* a[MR];
      KP_UNROLL for (int i = 0; i < MR; ++i) a[i] = (i < kHalf ? upper : lower) + i % kHalf * a_row;
      prefetch_to_l2(first), first += streams.step[0];
      prefetch_to_l2(second), second += streams.step[1];
      prefetch_to_l2(third), third += streams.step[2];
      tile.step(a, 0, b, last);
      upper = opaque(upper + a_column), lower = opaque(lower + a_column), b = opaque(b + b_row);
    } while (--left);
    T* c = panel.c + row * panel.c_row;
    if (panel.accumulate) tile.add(c, panel.c_row, last);
    tile.write(c, panel.c_row, last);
  }
  streams.at[0] = first, streams.at[1] = second, streams.at[2] = third;
}

}  // namespace

template <class T>
InPlacePanel<T>::InPlacePanel(Index rows, Index width) {
  with_constant<kNV>(ceil_div(width, kLanes<T>), [&](auto nv) {
    constexpr int NV = decltype(nv)::value, MR = most_rows(NV);
    const Index count = ceil_div(rows, MR), height = rows / count;
    taller_ = rows % count, shorter_ = count - taller_, first_shorter_ = taller_ * (height + 1);
    const auto code = [&](Index mr) {
      Tiles found;
      with_constant<MR>(mr, [&](auto constant) {
        constexpr int Rows = decltype(constant)::value;
        // With masks for free, one version serves.
        found = multiply_in_place<T, Rows, NV, true>;
        if constexpr (kVectorBytes < 64)
          if (width % kLanes<T> == 0) found = multiply_in_place<T, Rows, NV, false>;
      });
      return found;
    };
    run_taller_ = code(height + 1), run_shorter_ = code(height);
  });
}

template class InPlacePanel<float>;
template class InPlacePanel<double>;

}  // namespace kp::KP_ISA
