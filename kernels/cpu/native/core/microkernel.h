// The register-tiled product that every family is built on.
//
// A tile is MR rows by NV vectors of sums. Each step broadcasts one element from each row of A and
// loads one row of B. Rows of A are therefore contiguous along the depth, wherever they start, and
// need no interleaving. A packed panel of B is at most NR wide, and padded to whole vectors.
#pragma once

#include "core/activation.h"
#include "core/partition.h"

namespace kp::KP_ISA {

constexpr int kNV = tile_vectors(kRegisters);
template <class T>
constexpr int kNR = kNV * kLanes<T>;

// One vector across needs more rows to cover the latency of a multiply-add, and more than NV need
// fewer to fit in the registers.
constexpr int rows_for(int vectors) { return vectors == 1 ? 8 : std::min(kMR, kMR * kNV / vectors); }

// Memory to draw into L2 while a product runs: normally the next panel.
struct Ahead {
  const void* begin = nullptr;
  Index bytes = 0;

  Ahead part(Index index, Index parts) const {
    const Index size = ceil_div(bytes, parts);
    return {static_cast<const char*>(begin) + index * size, size};
  }
};

// The instruction of a step. core/dots.h has those for 16-bit numbers.
struct MultiplyAdd {
  template <class V>
  static KP_INLINE V add(V sum, V a, V b) { return sum + a * b; }
};

template <class T, int MR, int NV>
struct Tile {
  static constexpr int kRows = MR, kVectors = NV;
  Vec<T> sum[MR][NV] = {};

  // Adds column p of A times a row of B, whose last vector is `last`.
  template <class Dot = MultiplyAdd, class Last>
  KP_INLINE void step(const T* const (&a)[MR], Index p, const T* b, Last last) {
    // Past NV vectors, no register is left to hold B, and the instruction reads it from memory.
    constexpr int kHeld = std::min(NV, kNV);
    Vec<T> row[kHeld];
    KP_UNROLL for (int v = 0; v < kHeld; ++v)
      row[v] = v + 1 < NV ? load(b + v * kLanes<T>) : last.load(b + v * kLanes<T>);
    KP_UNROLL for (int i = 0; i < MR; ++i) {
      const Vec<T> element = splat(a[i][p]);
      KP_UNROLL for (int v = 0; v < kHeld; ++v) sum[i][v] = Dot::add(sum[i][v], element, row[v]);
      if constexpr (kHeld < NV) {
        KP_UNROLL for (int v = kHeld; v < NV; ++v) sum[i][v] = Dot::add(sum[i][v], element, b + v * kLanes<T>);
      }
    }
  }

  template <class Body>
  KP_INLINE void each(const Body& body) {
    KP_UNROLL for (int i = 0; i < MR; ++i) {
      KP_UNROLL for (int v = 0; v < NV; ++v) body(i, v, sum[i][v]);
    }
  }

  // Calls body(address, part, sum), for rows that are `step` apart.
  template <class Pointer, class Last, class Body>
  KP_INLINE void each_in_memory(Pointer row, Index step, Last last, const Body& body) {
    KP_UNROLL for (int i = 0; i < MR; ++i, row += step) {
      row = opaque(row);
      KP_UNROLL for (int v = 0; v < NV; ++v) {
        if (v + 1 < NV) body(row + v * kLanes<T>, Whole<T>{}, sum[i][v]);
        else body(row + v * kLanes<T>, last, sum[i][v]);
      }
    }
  }

  template <class Last>
  KP_INLINE void add(const T* from, Index step, Last last) {
    each_in_memory(from, step, last, [&](const T* at, auto part, Vec<T>& value) KP_LAMBDA {
      value += part.load(at);
    });
  }

  template <class Last>
  KP_INLINE void add_to_each_row(const T* from, Last last) {
    KP_UNROLL for (int v = 0; v < NV; ++v) {
      const Vec<T> value = v + 1 < NV ? load(from + v * kLanes<T>) : last.load(from + v * kLanes<T>);
      KP_UNROLL for (int i = 0; i < MR; ++i) sum[i][v] += value;
    }
  }

  template <class Last>
  KP_INLINE void write(T* to, Index step, Last last) {
    each_in_memory(to, step, last, [&](T* at, auto part, Vec<T>& value) KP_LAMBDA { part.store(at, value); });
  }
};

// Rows of A at a constant step.
template <class T>
struct StridedRows {
  const T* data;
  Index step;
  Ahead ahead = {};  // A second run, for what the caller will need after the product.

  static constexpr Index segments = 1;
  static constexpr bool kFetches = true;
  KP_INLINE bool is_zero(const T*) const { return false; }
  KP_INLINE const T* row(Index, Index i) const { return data + i * step; }
};

// Rows of A in `segments` pieces, each found through a table with `pitch` pointers a piece.
template <class T>
struct IndirectRows {
  const T* const* table;
  Index pitch, segments, offset;
  const T* zeros;  // The entry of a piece that lies in the padding, or null.

  static constexpr bool kFetches = false;
  static constexpr Ahead ahead = {};
  KP_INLINE bool is_zero(const T* piece) const { return piece - offset == zeros; }
  KP_INLINE const T* row(Index segment, Index i) const {
    return table[segment * pitch + i] + offset;
  }
};

template <class T>
struct Panel {
  const T* data;
  Index depth;  // Of each segment of A. The panel holds that many rows for each.
  Index width;
};

// Where sums go: c = activation(sums + [c] + bias + row_bias + residual).
template <class T>
struct Output {
  T* c;
  Index step;
  const T* bias = nullptr;      // One to a column.
  const T* residual = nullptr;  // Laid out as c.
  Activation activation = Activation::none;
  const T* row_bias = nullptr;
  bool accumulate = false;
  bool cached = false;  // Scratch, which needs no prefetch.

  Output at(Index row, Index column) const {
    Output moved = *this;
    moved.c += row * step + column;
    if (bias) moved.bias += column;
    if (residual) moved.residual += row * step + column;
    if (row_bias) moved.row_bias += row;
    return moved;
  }

  // For one of several slices of the depth. Each starts from zero, which also keeps errors small.
  Output slice(bool first, bool last) const {
    Output part = last ? *this : Output{c, step};
    part.accumulate = accumulate || !first;
    part.cached = cached;
    return part;
  }

  template <int MR, int NV>
  KP_INLINE void prefetch(Index row) const {
    const auto fetch = [&](const T* line) KP_LAMBDA {
      KP_UNROLL for (int i = 0; i < MR; ++i, line += step) {
        line = opaque(line);
        KP_UNROLL for (int j = 0; j < NV * kLanes<T>; j += kCacheLine / sizeof(T)) prefetch_to_l1(line + j);
      }
    };
    fetch(c + row * step);
    if (residual) fetch(residual + row * step);
  }

  template <int MR, int NV>
  KP_INLINE void write(Tile<T, MR, NV>& tile, Index row, Index width) const {
    const Part<T> last(width - (NV - 1) * kLanes<T>);
    T* to = c + row * step;
    if (accumulate) tile.add(to, step, last);
    if (bias) tile.add_to_each_row(bias, last);
    if (residual) tile.add(residual + row * step, step, last);
    if (row_bias) tile.each([&](int i, int, Vec<T>& v) KP_LAMBDA { v += row_bias[row + i]; });
    if (activation != Activation::none) {
      const Clamp<T> clamp(activation);
      tile.each([&](int, int, Vec<T>& v) KP_LAMBDA { v = clamp(v); });
    }
    tile.write(to, step, last);
    if (is_curved(activation)) activate(activation, to, MR, width, step);
  }
};

// With a small tile, a step is so short that fetching in each would take slots from the products.
constexpr int kStepsPerFetch = kRegisters == 16 ? 2 : 1;

// Prefetches a run of memory evenly over so many steps.
struct Fetcher {
  const char* at;
  Index step;

  KP_INLINE Fetcher(Ahead ahead, const void* harmless, Index steps)
      : at(static_cast<const char*>(ahead.bytes ? ahead.begin : harmless)),
        step(ahead.bytes ? std::min(kCacheLine, ceil_div(ahead.bytes, steps)) : 0) {}
  KP_INLINE void operator()() { prefetch_to_l2(at), at += step; }
};

// `count` tiles of MR rows from `row` on.
template <class Dot, int MR, int NV, class T, class Rows, class Sink>
__attribute__((noinline)) void multiply_tiles(Index row, Index count, const Rows& rows,
                                              const Panel<T>& panel, const Sink& sink,
                                              Fetcher (&fetchers)[2]) {
  Fetcher first = fetchers[0], second = fetchers[1];
  const Index depth = panel.depth;
  // A shallow tile is done before its own results could arrive.
  const Index lead = depth * rows.segments < 64 ? 3 * MR : 0;
  for (; count; --count, row += MR) {
    Tile<T, MR, NV> tile;
    if (!sink.cached) sink.template prefetch<MR, NV>(row + lead);
    const T* b = panel.data;
    Index segment = 0;
    do {
      const T* a[MR];
      KP_UNROLL for (int i = 0; i < MR; ++i) a[i] = rows.row(segment, row + i);
      bool padding = true;
      KP_UNROLL for (int i = 0; i < MR; ++i) padding = padding && rows.is_zero(a[i]);
      if (__builtin_expect(padding, 0)) {
        b += depth * NV * kLanes<T>;
        continue;
      }
      const auto step = [&](Index p) KP_LAMBDA {
        tile.template step<Dot>(a, p, b, Whole<T>{});
        b += NV * kLanes<T>;
      };
      Index p = 0;
      do {
        first();
        if constexpr (Rows::kFetches && NV > 1) second();
        step(p);
        if (kStepsPerFetch == 2 && ++p < depth) step(p);
      } while (++p < depth);
    } while (++segment < rows.segments);
    sink.write(tile, row, panel.width);
  }
  fetchers[0] = first, fetchers[1] = second;
}

// `count` rows of A times one panel. Tiles differ by at most one row, so that none is very short.
template <class Dot = MultiplyAdd, int MostVectors = kNV, class T, class Rows, class Sink>
void multiply(Index count, const Rows& rows, const Panel<T>& panel, const Sink& sink,
              Ahead ahead = {}) {
  with_constant<MostVectors>(ceil_div(panel.width, kLanes<T>), [&](auto nv) KP_LAMBDA {
    constexpr int NV = decltype(nv)::value, MR = rows_for(NV);
    const Index tiles = ceil_div(count, MR), height = count / tiles, taller = count % tiles;
    const Index steps = tiles * rows.segments * ceil_div(panel.depth, kStepsPerFetch);
    Fetcher fetchers[2] = {{ahead, panel.data, steps}, {rows.ahead, panel.data, steps}};
    const auto run = [&](Index row, Index number, Index mr) KP_LAMBDA {
      with_constant<MR>(mr, [&](auto constant) KP_LAMBDA {
        multiply_tiles<Dot, decltype(constant)::value, NV>(row, number, rows, panel, sink, fetchers);
      });
    };
    if (taller) run(0, taller, height + 1);
    run(taller * (height + 1), tiles - taller, height);
  });
}

#define KP_MULTIPLY(T, Rows) \
  template void multiply<MultiplyAdd, kNV>(Index, const Rows<T>&, const Panel<T>&, const Output<T>&, Ahead)
extern KP_MULTIPLY(float, StridedRows);
extern KP_MULTIPLY(float, IndirectRows);
extern KP_MULTIPLY(double, StridedRows);
extern KP_MULTIPLY(double, IndirectRows);

}  // namespace kp::KP_ISA
