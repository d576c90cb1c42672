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
      // Narrow rows without gaps that `regroup` does not take may spill into the rows that are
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

// N vectors hold a matrix with N rows, or its transpose. Each vector of the other form is built in
// N - 1 steps. A step takes the lanes that come from vector `Source`, and keeps the rest.
template <int L, int N, bool Weaves, int Result, int Source>
struct Regroup {
  static constexpr int lane(int i) {
    const int at = Result * L + i, from = Weaves ? at % N * L + at / N : i * N + Result;
    return from / L == Source ? L + from % L : Source == 1 ? from % L : i;
  }
};

template <class T, int N, bool Weaves, int Result, int Source = N - 1>
KP_INLINE Vec<T> regrouped(const Vec<T> (&all)[N]) {
  if constexpr (Source == 0) return all[0];
  else return shuffle<Regroup<kLanes<T>, N, Weaves, Result, Source>>(regrouped<T, N, Weaves, Result, Source - 1>(all), all[Source]);
}

// Weaves a few planes, such as an image's colours, into pixels without gaps, or takes those apart.
// Returns how many of the pixels it has done: as many as fill whole vectors.
template <class T, bool Weaves, int... Results>
Index regroup(T* to, const T* from, Index plane, Index pixels, std::integer_sequence<int, Results...>) {
  constexpr int L = kLanes<T>, N = sizeof...(Results);
  Index i = 0;
  for (; i + L <= pixels; i += L) {
    const Vec<T> all[] = {load(from + (Weaves ? Results * plane + i : i * N + Results * L))...};
    (store(to + (Weaves ? i * N + Results * L : Results * plane + i), regrouped<T, N, Weaves, Results>(all)), ...);
  }
  return i;
}

template <class T, bool Weaves>
Index regroup(T* to, const T* from, Index planes, Index plane, Index pixels) {
  switch (planes) {
    case 2: return regroup<T, Weaves>(to, from, plane, pixels, std::make_integer_sequence<int, 2>{});
    case 3: return regroup<T, Weaves>(to, from, plane, pixels, std::make_integer_sequence<int, 3>{});
    case 4: return regroup<T, Weaves>(to, from, plane, pixels, std::make_integer_sequence<int, 4>{});
    default: return 0;
  }
}

}  // namespace

template <class T>
void pack(T* to, Index pitch, const Operand<T>& from, Index rows, Index columns, bool pad) {
  if (from.transposed) {
    Operand<T> rest = from;
    if (!pad && !from.others) {
      const Index woven = pitch == columns ? regroup<T, true>(to, from.data, columns, from.step, rows) : 0;
      const Index parted = !woven && from.step == rows ? regroup<T, false>(to, from.data, rows, pitch, columns) : 0;
      to += woven * pitch + parted, rest.data += woven + parted * from.step, rows -= woven, columns -= parted;
    }
    return pack_transposed(to, pitch, rest, rows, columns, pad);
  }
  with_constant<4>(from.others + 1, [&](auto terms) {
    pack_straight<decltype(terms)::value - 1>(to, pitch, from, rows, columns, pad);
  });
}

template void pack(float*, Index, const Operand<float>&, Index, Index, bool);
template void pack(double*, Index, const Operand<double>&, Index, Index, bool);

}  // namespace kp::KP_ISA
