// The tiled product. What its operands are is up to their Sources, and how it multiplies is up to
// its warp product.
#include <epilogue.cuh>
#include <warp_product.cuh>

// How the work is dealt to blocks: by tile, then by batch, then by part of the depth.
struct Partition {
  Word rows, columns, depth;
  Word row_tiles, column_tiles, batches;
  Word part_depth;  // A multiple of the tile's depth.
};

// Element (row, column) lies at row * row_stride + column / plane * plane_stride + column % plane.
// Planes let the columns run through several images.
struct Destination {
  void* data;
  Long part_stride, batch_stride, row_stride, plane_stride;
  Divisor plane;
  int bias_stride;  // From one batch to the next.
  int bias_by_row;
  int aligned;  // Quads of columns are whole and aligned, in the residual too.
  int raw;      // Store the sums as they are, in the type of sums, and skip the epilogue.
};

template <class T, template <class, class, int, int> class Product, int Rows, int Columns,
          int Depth, int WarpRows, int WarpColumns, int Stages, class SourceA, class SourceB>
struct Gemm {
  using TileA = Tile<T, Rows, Depth, SourceA::kDepthMajor>;
  using TileB = Tile<T, Columns, Depth, SourceB::kDepthMajor>;
  using Warp = Product<TileA, TileB, WarpRows, WarpColumns>;

  static constexpr int kWarpsAcross = Columns / WarpColumns, kWarpsDown = Rows / WarpRows;
  static constexpr int kThreads = kWarpsAcross * kWarpsDown * kWarp;
  static constexpr int kStage = TileA::kSize + TileB::kSize;
  // The sums leave through shared memory, one row of warps at a time, to be stored in whole lines.
  static constexpr int kSumPitch = Columns + 8;
  static constexpr int kSharedBytes =
      most(Stages * kStage * sizeof(T), WarpRows * kSumPitch * sizeof(Sum<T>));
  // Blocks that run together cover a band of this many rows of tiles, and share operands in L2.
  static constexpr unsigned kBand = 8;
  static_assert(Stages >= 2 && Rows % WarpRows == 0 && Columns % WarpColumns == 0);

  struct Task {
    unsigned row, column, batch, part;
  };

  template <class A, class B>
  static DEVICE void run(const A& a, const B& b, const Partition& p, const Destination& to,
                         const Epilogue& epilogue) {
    const Task task = task_of_block(p);
    Warp warp;
    accumulate(warp, SourceA{a}, SourceB{b}, p, task);

    Sum<T>* const staged = reinterpret_cast<Sum<T>*>(shared_memory());
#pragma unroll 1
    for (int down = 0; down < kWarpsDown; ++down) {
      barrier();  // Others may still be reading the operands, or the last row of sums, from here.
      if (warp_index() / kWarpsAcross == down) {
        Sum<T>* const mine = staged + warp_index() % kWarpsAcross * WarpColumns;
        warp.each([&](int row, int column, auto sums) {
          store_vector(mine + row * kSumPitch + column, sums);
        });
      }
      barrier();  // Threads store sums that other warps have staged.
      const Task slab = {task.row + down * WarpRows, task.column, task.batch, task.part};
      if (to.aligned) write<kQuad<T>>(staged, slab, p, to, epilogue);
      else write<1>(staged, slab, p, to, epilogue);
    }
  }

 private:
  static DEVICE Task task_of_block(const Partition& p) {
    const unsigned tiles = p.row_tiles * p.column_tiles;
    const unsigned tile = block_index() % tiles, product = block_index() / tiles;
    const unsigned top = tile / p.column_tiles / kBand * kBand;
    const unsigned height = least(kBand, p.row_tiles - top), in_band = tile - top * p.column_tiles;
    return {(top + in_band % height) * Rows, in_band / height * Columns, product % p.batches,
            product / p.batches};
  }

  // A ring of Stages tiles: while one is multiplied, the others are on their way. Every step
  // commits one group of copies, even an empty one, so that the count of pending groups holds.
  static DEVICE void accumulate(Warp& warp, const SourceA& a_source, const SourceB& b_source,
                                const Partition& p, const Task& task) {
    Loader<TileA, SourceA, kThreads> a(a_source, task.batch, task.row);
    Loader<TileB, SourceB, kThreads> b(b_source, task.batch, task.column);
    T* const ring = reinterpret_cast<T*>(shared_memory());
    const int a_corner = TileA::offset(warp_index() / kWarpsAcross * WarpRows, 0);
    const int b_corner = TileA::kSize + TileB::offset(warp_index() % kWarpsAcross * WarpColumns, 0);
    const unsigned begin = task.part * p.part_depth, end = least(begin + p.part_depth, p.depth);
    const int steps = ceil_div<unsigned>(end - begin, Depth);

    int filling = 0;
#pragma unroll 1
    for (int step = 1 - Stages; step < steps; ++step) {
      T* const next = ring + filling * kStage;
      filling = filling + 1 == Stages ? 0 : filling + 1;
      if (step >= 0) {
        await_copies<Stages - 2>();
        barrier();  // This step's tile has arrived, and nobody still reads the one to be refilled.
      }
      const int ahead = step + Stages - 1;
      if (ahead < steps) {
        a.fetch(next, begin + unsigned(ahead) * Depth, end);
        b.fetch(next + TileA::kSize, begin + unsigned(ahead) * Depth, end);
      }
      commit_copies();
      if (step >= 0) {
        const T* const current = ring + filling * kStage;
        warp.template multiply<Depth>(current + a_corner, current + b_corner);
      }
      if (ahead < steps) {
        a.deposit(next);
        b.deposit(next + TileA::kSize);
      }
    }
  }

  // A thread keeps to its Width columns, so it works out their place and their bias once.
  template <int Width>
  static DEVICE void write(const Sum<T>* staged, const Task& slab, const Partition& p,
                           const Destination& to, const Epilogue& epilogue) {
    constexpr int kAcross = Columns / Width;
    static_assert(kThreads % kAcross == 0);
    const int across = thread_index() % kAcross * Width;
    const Word column = slab.column + across;
    if (column >= p.columns) return;

    Word plane = column;
    Long top = to.plane.peel(plane);
    top += plane * to.plane_stride + slab.batch * to.batch_stride + slab.part * to.part_stride;
    const Long channels = Long(slab.batch) * to.bias_stride;
    Sum<T> bias[Width];
#pragma unroll
    for (int e = 0; e < Width; ++e) {
      bias[e] = to.bias_by_row ? 0 : epilogue.bias_of<T>(channels + column + e);
    }
#pragma unroll 1
    for (int down = thread_index() / kAcross; down < WarpRows; down += kThreads / kAcross) {
      const Word row = slab.row + down;
      if (row >= p.rows) break;
      auto sums = load_vector<Width>(staged + down * kSumPitch + across);
      const Long offset = top + row * to.row_stride;
      if (to.raw) {
        store_vector(static_cast<Sum<T>*>(to.data) + offset, sums);
        continue;
      }
      const Sum<T> row_bias = to.bias_by_row ? epilogue.bias_of<T>(channels + row) : 0;
#pragma unroll
      for (int e = 0; e < Width; ++e) sums.at[e] += bias[e] + row_bias;
      epilogue.emit(static_cast<T*>(to.data), offset, sums);
    }
  }
};
