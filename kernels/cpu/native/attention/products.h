// The two products of tiled attention, on operands that lie in scratch.
#pragma once

#include "attention/frame.h"
#include "core/dots.h"
#include "core/microkernel.h"

namespace kp::KP_ISA {

// Rows in scratch, which have room for whole vectors.
struct Matrix {
  float* data;
  Index pitch;

  float* row(Index i) const { return data + i * pitch; }
  Matrix from(Index first_row) const { return {row(first_row), pitch}; }
};

// c = a times b. Rows of c are written, and their decays and scales read, up to a multiple of 4.
struct Product {
  Index rows, depth, columns;
  Matrix a, b, c;
  const float* decays = nullptr;  // With these, each row of c is multiplied by its own, and added to.
  // With a Dot of core/dots.h, a and b hold the bits of pairs, and sums are multiplied by these.
  const float *row_scales = nullptr, *column_scales = nullptr;
};

template <class Dot, int MR, int NV>
__attribute__((noinline)) void multiply_rows(const Product& p, Range rows, Index column, Prefetcher& prefetch) {
  using V = Vec<float>;
  using T = std::conditional_t<std::is_same_v<Dot, MultiplyAdd>, float, Pair>;
  constexpr int L = kLanes<float>;
  for (Index row = rows.begin; row < rows.end; row += MR) {
    prefetch();
    // The last row stands in for those past it.
    const auto source = [&](int i) KP_LAMBDA { return std::min(row + i, p.rows - 1); };
    const float *a[MR], *b = p.b.data + column;
    KP_UNROLL for (int i = 0; i < MR; ++i) a[i] = opaque(p.a.row(source(i)));
    Vec<T> sums[MR][NV] = {};
    Index step = 0;
    do {
      Vec<T> held[NV];
      KP_UNROLL for (int v = 0; v < NV; ++v) held[v] = in_register(Vec<T>(load(b + v * L)));
      KP_UNROLL for (int i = 0; i < MR; ++i) {
        const Vec<T> element = splat(bit_cast<T>(a[i][step]));
        KP_UNROLL for (int v = 0; v < NV; ++v) sums[i][v] = Dot::add(sums[i][v], element, held[v]);
      }
      b += p.b.pitch;
    } while (++step < p.depth);

    const Product own = p;  // No store can change a copy.
    const auto write = [&](auto adds) KP_LAMBDA {
      float* c = own.c.row(row) + column;
      KP_UNROLL for (int i = 0; i < MR; ++i, c = opaque(c + own.c.pitch)) {
        KP_UNROLL for (int v = 0; v < NV; ++v) {
          V sum = __builtin_convertvector(sums[i][v], V);
          if constexpr (std::is_same_v<T, Pair>) sum = sum * own.row_scales[row + i] * load(own.column_scales + column + v * L);
          if constexpr (adds) sum += own.decays[row + i] * load(c + v * L);
          store(c + v * L, sum);
        }
      }
    };
    own.decays ? write(std::true_type{}) : write(std::false_type{});
  }
}

// In tiles of six rows and then of four, which together reach any even number but two.
template <class Dot>
void multiply_in_scratch(const Product& p, Prefetcher& prefetch) {
  constexpr int L = kLanes<float>;
  const Index even = round_up(p.rows, 2), in_sixes = std::max<Index>(0, even - even % 6 - (even % 6 == 2) * 6);
  for (Index column = 0, left = ceil_div(p.columns, L); left;) {
    // One vector across is too few sums to keep the multipliers busy.
    const Index vectors = left == kNV + 1 && kNV > 2 ? kNV - 1 : std::min<Index>(left, kNV);
    with_constant<kNV>(vectors, [&](auto nv) KP_LAMBDA {
      if (in_sixes) multiply_rows<Dot, 6, decltype(nv)::value>(p, {0, in_sixes}, column, prefetch);
      if (in_sixes < p.rows) multiply_rows<Dot, 4, decltype(nv)::value>(p, {in_sixes, p.rows}, column, prefetch);
    });
    column += vectors * L, left -= vectors;
  }
}

}  // namespace kp::KP_ISA
