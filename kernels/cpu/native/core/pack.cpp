#include "core/pack.h"

namespace kp::KP_ISA {
namespace {

template <int Others, class T, class Lanes>
KP_INLINE Vec<T> load_sum(const Operand<T>& from, Index offset, Lanes part) {
  Vec<T> sum = part.load(from.data + offset);
  KP_UNROLL for (int t = 0; t < Others; ++t)
    sum += from.other[t].sign * part.load(from.data + offset + from.other[t].offset);
  return sum;
}

template <int Others, class T>
void pack_straight(T* to, Index pitch, const Operand<T> from, Index rows, Index columns, bool pad) {
  for (Index i = 0; i < rows; ++i, to += pitch)
    each_vector<T>(columns, [&](Index j, auto part) KP_LAMBDA {
      const Vec<T> value = load_sum<Others>(from, i * from.step + j, part);
      pad ? store(to + j, value) : part.store(to + j, value);
    });
}

template <class T>
void pack_transposed(T* to, Index pitch, const Operand<T> from, Index rows, Index columns,
                     bool pad) {
  constexpr int L = kLanes<T>;
  for (Index j = 0; j < columns; j += L) {
    const Index width = std::min<Index>(L, columns - j);
    const Part<T> across(pad ? L : width);
    for (Index i = 0; i < rows; i += L) {
      const Part<T> down(rows - i);
      Vec<T> square[L];
      KP_UNROLL for (int l = 0; l < L; ++l)
        square[l] = l < width ? down.load(from.data + (j + l) * from.step + i) : Vec<T>{};
      for (int t = 0; t < from.others; ++t) {
        const T* term = from.data + from.other[t].offset + j * from.step + i;
        KP_UNROLL for (int l = 0; l < L; ++l)
          if (l < width) square[l] += from.other[t].sign * down.load(term + l * from.step);
      }
      transpose<T>(square);
      // Narrow rows without gaps, as of an image's three colours, may spill into the rows that are
      // written next. Storing part of a vector is many times slower on some processors.
      if (pitch == columns && columns < L && (i + L - 1) * pitch + L <= rows * pitch) {
        KP_UNROLL for (int l = 0; l < L; ++l) store(to + (i + l) * pitch, square[l]);
        continue;
      }
      KP_UNROLL for (int l = 0; l < L; ++l)
        if (i + l < rows) across.store(to + (i + l) * pitch + j, square[l]);
    }
  }
}

}  // namespace

template <class T>
void pack(T* to, Index pitch, const Operand<T>& from, Index rows, Index columns, bool pad) {
  if (from.transposed) return pack_transposed(to, pitch, from, rows, columns, pad);
  with_constant<4>(from.others + 1, [&](auto terms) {
    pack_straight<decltype(terms)::value - 1>(to, pitch, from, rows, columns, pad);
  });
}

template void pack(float*, Index, const Operand<float>&, Index, Index, bool);
template void pack(double*, Index, const Operand<double>&, Index, Index, bool);

}  // namespace kp::KP_ISA
