// im2win with the window tensor built a tile at a time in shared memory.
//
// A line of a tile is one column of a window: the filter's rows by the channels. Neighbouring
// windows overlap in the tile, so each tap of a filter's row multiplies the same lines, moved on by
// one. A strided row is split into phases, each with lines of its own.
#include <epilogue.cuh>
#include <image.cuh>
#include <warp_product.cuh>

// Each output row has a few lines more than windows. Their sums are computed and dropped.
struct Overlap {
  Word taps;
  Word depth, padded_depth;  // Of a line, and of a tap of the weights.
  Word fresh;                // The lines of a tile at which a whole window starts.
  Divisor filter_tiles, line_tiles;
};

template <class T, template <class, class, int, int> class Product, int Lines, int Filters,
          int Depth, int WarpLines, int WarpFilters, class Source>
struct SharedWindows {
  using Columns = Tile<T, Lines, Depth, true>;
  using Weights = Tile<T, Filters, Depth, true>;
  using WeightSource = MatrixSource<T, true, true>;
  using Warp = Product<Columns, Weights, WarpLines, WarpFilters>;

  static constexpr bool kPlanar = Source::kAcrossLines;
  static constexpr int kWarpsAcross = Filters / WarpFilters;
  static constexpr int kThreads = Lines / WarpLines * kWarpsAcross * kWarp;
  // Windows that start in a tile's last lines read on into a margin of zeros.
  static constexpr int kMargin = 16 * Columns::kPitch;
  static constexpr int kStage = Columns::kSize + kMargin + Weights::kSize;
  // Sums are staged with the result's contiguous axis last.
  static constexpr int kSumPitch = kPlanar ? Lines + 4 : Filters + 8;
  static constexpr int kSharedBytes =
      most(2 * kStage * sizeof(T), (kPlanar ? Filters : Lines) * kSumPitch * sizeof(Sum<T>));

  struct Task {
    Word group, line, filter;
  };

  static DEVICE void run(const Windows& from, const Matrices& weights, const Overlap& p,
                         const Images& to, const Epilogue& epilogue) {
    Word group = block_index();
    const Word filter = p.filter_tiles.peel(group) * Filters;
    const Word line = p.line_tiles.peel(group) * p.fresh;
    const Task task = {group, line, filter};
    for (int i = thread_index() * kChunk<T>; i < kMargin; i += kThreads * kChunk<T>) {
      store_vector(columns(0) + Columns::kSize + i, Chunk<T>{});
      store_vector(columns(1) + Columns::kSize + i, Chunk<T>{});
    }
    Warp warp;
#pragma unroll 1
    for (Word phase = 0; phase < least<Word>(from.stride_w, p.taps); ++phase) {
      accumulate(warp, from, weights, p, task, phase);
    }

    Sum<T>* const staged = reinterpret_cast<Sum<T>*>(shared_memory());
    barrier();  // Others may still be reading the operands from here.
    warp.each([&](int row, int column, auto sums) {
      row += warp_line(), column += warp_filter();
      if constexpr (kPlanar) {
#pragma unroll
        for (int e = 0; e < int(sizeof(sums) / sizeof(Sum<T>)); ++e) {
          store(staged + (column + e) * kSumPitch + row, sums.at[e]);
        }
      } else {
        store_vector(staged + row * kSumPitch + column, sums);
      }
    });
    barrier();  // Threads store sums that other warps have staged.
    write(staged, from, weights.outer_size, p, task, to, epilogue);
  }

 private:
  static DEVICE int warp_line() { return warp_index() / kWarpsAcross * WarpLines; }
  static DEVICE int warp_filter() { return warp_index() % kWarpsAcross * WarpFilters; }
  static DEVICE T* columns(int i) { return reinterpret_cast<T*>(shared_memory()) + i % 2 * kStage; }
  static DEVICE T* filters(int i) { return columns(i) + Columns::kSize + kMargin; }

  // Both operands are double-buffered: the weights change with every step, and the columns once
  // all taps have used them.
  static DEVICE void accumulate(Warp& warp, Windows from, const Matrices& weights, const Overlap& p,
                                const Task& task, Word phase) {
    from.pad_left -= phase;
    Loader<Columns, Source, kThreads> a(Source{from}, task.group, task.line);
    Loader<Weights, WeightSource, kThreads> b(WeightSource{weights}, task.group, task.filter);
    const int taps = ceil_div<Word>(p.taps - phase, from.stride_w);
    const int steps = ceil_div<Word>(p.depth, Depth) * taps;
    int slice = -1, tap = taps - 1;
#pragma unroll 1
    for (int step = -1; step < steps; ++step) {
      await_copies<0>();
      barrier();  // This step's tiles have arrived, and nobody still reads those to be refilled.
      const bool more = step + 1 < steps, turns = tap + 1 == taps;
      const int next_slice = slice + turns, next_tap = turns ? 0 : tap + 1;
      if (more) {
        const Word start = (phase + next_tap * from.stride_w) * p.padded_depth;
        b.fetch(filters(step + 1), start + next_slice * Depth, start + p.padded_depth);
        if (turns) a.fetch(columns(next_slice), next_slice * Depth, p.depth);
      }
      commit_copies();
      if (step >= 0) {
        warp.template multiply<Depth>(columns(slice) + Columns::offset(warp_line() + tap, 0),
                                      filters(step) + Weights::offset(warp_filter(), 0));
      }
      if (more) {
        b.deposit(filters(step + 1));
        if (turns) a.deposit(columns(next_slice));
      }
      slice = next_slice, tap = next_tap;
    }
  }

  static DEVICE void write(const Sum<T>* staged, const Windows& from, Word group_filters,
                           const Overlap& p, const Task& task, const Images& to,
                           const Epilogue& epilogue) {
    constexpr int kFast = kPlanar ? Lines : Filters;
#pragma unroll 1
    for (Word i = thread_index(); i < Lines * Filters; i += kThreads) {
      const Word fast = i % kFast, slow = i / kFast;
      const Word line = kPlanar ? fast : slow, filter = task.filter + (kPlanar ? slow : fast);
      const Sum<T> sum = load(staged + slow * kSumPitch + fast);
      Word image = task.line + line;
      if (line >= p.fresh || image >= from.count || filter >= group_filters) continue;
      const int x = from.across.peel(image), y = from.down.peel(image);
      if (x >= to.width) continue;
      const int channel = task.group * group_filters + filter;
      epilogue.emit(static_cast<T*>(to.data), to.offset(image, channel, y, x),
                    Vector<Sum<T>, 1>{sum + epilogue.bias_of<T>(channel)});
    }
  }
};
