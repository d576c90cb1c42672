// An operand's tile in shared memory, and how a block fills it.
//
// Both operands of a product are indexed by (outer, depth): depth is summed over, and outer is a
// row of A or a column of B. An operand is depth-major if depth is its contiguous axis.
#pragma once
#include <common.cuh>

template <class Element, int Outer, int Depth, bool DepthMajor> struct Tile {
  using T = Element;
  static constexpr bool kDepthMajor = DepthMajor;
  static constexpr int kDepth = Depth;
  static constexpr int kLines = DepthMajor ? Outer : Depth, kLength = DepthMajor ? Depth : Outer;
  static_assert(kLength % (2 * kChunk<T>) == 0);

  // Lines are an odd number of chunks apart, so a chunk from each of eight lines covers all banks.
  // Outer-major floats are read as 8 words from each of 4 lines, which takes two chunks of padding.
  static constexpr int kPitch = kLength + kChunk<T> * (!DepthMajor && sizeof(T) == 4 ? 2 : 1);
  static constexpr int kSize = kLines * kPitch;

  static DEVICE int offset(int outer, int depth) {
    return DepthMajor ? outer * kPitch + depth : depth * kPitch + outer;
  }
};

// Where a chunk comes from: `count` elements, `step` apart, and then zeros. `count` may be any int.
template <class T> struct Run {
  const T* first;
  int count, step;

  // For a run that is a whole aligned chunk, or empty.
  DEVICE Chunk<T> whole() const { return count > 0 ? load_vector<kChunk<T>>(first) : Chunk<T>{}; }

  DEVICE Chunk<T> gather() const {
    Chunk<T> chunk;
#pragma unroll
    for (int e = 0; e < kChunk<T>; ++e) chunk.at[e] = e < count ? load(first + e * step) : T{};
    return chunk;
  }
};

// Copies that are asynchronous from Ampere on. Turing has none, so there these two do nothing.
DEVICE void commit_copies() {
  if constexpr (kArch >= 80) cp_async_commit();
}
template <int Pending> DEVICE void await_copies() {
  if constexpr (kArch >= 80) cp_async_wait<Pending>();
}

// A Source has:
//   kAligned      every run is a whole aligned chunk, or empty
//   kAcrossLines  neighbouring lines, not neighbouring chunks, are close in global memory
//   outer(batch, index)         what can be worked out once for an outer index
//   run(outer, depth, end)      the chunk that starts there, cut off at a depth of `end`
//   gather(outer, depth, end)   its elements, for a Source that is not aligned
template <class T, class Source>
DEVICE Chunk<T> read_chunk(const Source& source, const typename Source::Outer& outer,
                           unsigned depth, unsigned end) {
  if constexpr (Source::kAligned) return source.run(outer, depth, end).whole();
  else return source.gather(outer, depth, end);
}

// Moves tiles from a Source to shared memory in two steps, so that arithmetic can go between them.
// After fetch and deposit, a tile is visible once its copies are awaited and a barrier is passed.
template <class Tile, class Source, int Threads> class Loader {
  using T = typename Tile::T;
  static constexpr bool kAsync = Source::kAligned && kArch >= 80;
  static constexpr int kPerLine = Tile::kLength / kChunk<T>;
  static constexpr int kFast = Source::kAcrossLines ? Tile::kLines : kPerLine;
  static constexpr int kSlots = Tile::kLines * kPerLine / Threads;
  static_assert(Threads % kFast == 0 && kSlots * Threads == Tile::kLines * kPerLine);

  struct Slot {
    int outer, depth;
  };

  static DEVICE Slot slot(int i) {
    const unsigned fast = thread_index() % kFast;
    unsigned slow = thread_index() / kFast;
    // Eight lanes store at once. If they span two lines, those four apart use different banks.
    if constexpr (kFast == 4) slow = (slow & ~7u) | (slow & 1) << 2 | (slow >> 1 & 3);
    slow += i * (Threads / kFast);
    const int line = Source::kAcrossLines ? fast : slow;
    const int along = (Source::kAcrossLines ? slow : fast) * kChunk<T>;
    return Tile::kDepthMajor ? Slot{line, along} : Slot{along, line};
  }

  static DEVICE T* place(T* tile, int i) {
    return tile + Tile::offset(slot(i).outer, slot(i).depth);
  }

  const Source source;
  typename Source::Outer outers[kSlots];
  Chunk<T> held[kSlots];

 public:
  DEVICE Loader(const Source& from, unsigned batch, unsigned first_outer) : source(from) {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) outers[i] = source.outer(batch, first_outer + slot(i).outer);
  }

  DEVICE void fetch(T* tile, unsigned depth, unsigned end) {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if constexpr (kAsync) {
        const Run<T> run = source.run(outers[i], depth + slot(i).depth, end);
        cp_async(place(tile, i), run.first, run.count > 0);
      } else {
        held[i] = read_chunk<T>(source, outers[i], depth + slot(i).depth, end);
      }
    }
  }

  DEVICE void deposit(T* tile) {
    if constexpr (!kAsync) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) store_vector(place(tile, i), held[i]);
    }
  }
};

// Strides are in elements. `line_stride` is that of the axis that is not contiguous.
struct Matrices {
  const void* data;
  Long batch_stride, line_stride;
  Word outer_size;
};

template <class T, bool DepthMajor, bool Aligned> struct MatrixSource {
  static constexpr bool kDepthMajor = DepthMajor, kAligned = Aligned, kAcrossLines = false;
  const Matrices& p;

  struct Outer {
    const T* first;
    int left;
  };

  DEVICE Outer outer(unsigned batch, unsigned index) const {
    const Long offset = batch * p.batch_stride + index * (DepthMajor ? p.line_stride : 1);
    return {static_cast<const T*>(p.data) + offset, int(p.outer_size - index)};
  }

  DEVICE Run<T> run(const Outer& outer, unsigned depth, unsigned end) const {
    if constexpr (DepthMajor) {
      return {outer.first + depth, outer.left > 0 ? int(end - depth) : 0, 1};
    } else {
      return {outer.first + depth * p.line_stride, depth < end ? outer.left : 0, 1};
    }
  }

  DEVICE Chunk<T> gather(const Outer& outer, unsigned depth, unsigned end) const {
    return run(outer, depth, end).gather();
  }
};
