// The Winograd template for 3x3 filters: F(M x M), with its stages fused in one kernel or apart.
//
// A tile is N x N inputs, which give M x M outputs. Each of its N x N positions is one matrix
// product, of tiles by channels and channels by filters. `Transform` is generated before this file.
// Transforms and sums are in float, whatever the type of the operands.
#include <epilogue.cuh>
#include <image.cuh>
#include <warp_product.cuh>

template <class T, int M> struct Stages {
  using Axis = Transform<M, 3>;
  static constexpr int N = M + 2, kPositions = N * N;
  // A transformed input is a sum of four, which must not overflow where none of them does.
  static constexpr float kShrink = kSame<T, Half> ? 0.25f : 1.0f;

  // Applies `along` down each column of what `read` gives, and then across each row.
  template <int In, int Out, class Read, class Along>
  static DEVICE void both_ways(Read read, Along along, float (&result)[Out][Out]) {
    float rows[Out][In];
#pragma unroll
    for (int j = 0; j < In; ++j) {
      float in[In], out[Out];
#pragma unroll
      for (int i = 0; i < In; ++i) in[i] = read(i, j);
      along(in, out);
#pragma unroll
      for (int i = 0; i < Out; ++i) rows[i][j] = out[i];
    }
#pragma unroll
    for (int i = 0; i < Out; ++i) along(rows[i], result[i]);
  }

  template <class Read, class Write> static DEVICE void input(Read read, Write write) {
    float tile[N][N];
    both_ways<N, N>(read, [](const float* in, float* out) { Axis::input(in, out); }, tile);
#pragma unroll
    for (int p = 0; p < kPositions; ++p) write(p, narrow<T>(kShrink * tile[p / N][p % N]));
  }

  // Finishes one filter's tile, whose first output is at (y, x). `Out` is T, or float for a part.
  template <class Out, bool Planar, bool Pool, class Read>
  static DEVICE void output(Read read, Word image, int filter, int y, int x, const Images& to,
                            const Epilogue& epilogue) {
    float tile[M][M];
    both_ways<N, M>([&](int i, int j) { return read(i * N + j); },
                    [](const float* in, float* out) { Axis::output(in, out); }, tile);
    const float bias = epilogue.bias_of<T>(filter);
    const auto sum = [&](int i, int j) { return tile[i][j] * (1 / kShrink) + bias; };
    Out* const result = static_cast<Out*>(to.data);
    constexpr int kStep = Pool ? 2 : 1;
#pragma unroll
    for (int i = 0; i < M; i += kStep) {
      if (y + i + kStep > to.height) continue;
      if (Planar && !Pool && to.aligned) {
        Vector<float, M> row;
#pragma unroll
        for (int j = 0; j < M; ++j) row.at[j] = sum(i, j);
        epilogue.emit(result, to.offset(image, filter, y + i, x), row);
        continue;
      }
#pragma unroll
      for (int j = 0; j < M; j += kStep) {
        if (x + j + kStep > to.width) continue;
        const Long offset = to.offset(image, filter, (y + i) / kStep, (x + j) / kStep);
        if constexpr (Pool) {
          const auto at = [&](int di, int dj) { return epilogue.activate(sum(i + di, j + dj)); };
          const float largest = larger(larger(at(0, 0), at(0, 1)), larger(at(1, 0), at(1, 1)));
          store(result + offset, narrow<Out>(largest));
        } else {
          epilogue.emit(result, offset, Vector<float, 1>{sum(i, j)});
        }
      }
    }
  }
};

// One dense matrix for each position. Its lines are padded with zeros, or with repeats.
struct Transformed {
  void* data;
  Long lines, length;
};

struct FilterBank {
  const void* data;  // Dense (filter, channel, 3, 3).
  Word filters, channels;
};

// Writes filters by channels.
template <class T, int M> struct FilterStage : Elementwise {
  using S = Stages<T, M>;

  static DEVICE void run(const FilterBank& from, const Transformed& to) {
    each(to.lines * to.length, [&](const Long index) {
      Long filter = index;
      const Long channel = peel(filter, to.length);
      const bool real = filter < from.filters && channel < from.channels;
      const T* const taps =
          static_cast<const T*>(from.data) + (filter * from.channels + channel) * 9;
      float tile[S::N][S::N];
      S::template both_ways<3, S::N>(
          [&](int i, int j) { return real ? widen(load(taps + i * 3 + j)) : 0.0f; },
          [](const float* in, float* out) { S::Axis::filter(in, out); }, tile);
#pragma unroll
      for (int p = 0; p < S::kPositions; ++p) {
        T* const matrix = static_cast<T*>(to.data) + p * to.lines * to.length;
        store(matrix + index, narrow<T>(tile[p / S::N][p % S::N]));
      }
    });
  }
};

// The stages apart. Their matrices are tiles by channels, or the transpose for planar images, so
// that lanes follow the contiguous axis on both sides.
template <class T, int M, bool Planar> struct InputStage : Elementwise {
  static DEVICE void run(const Windows& from, const Transformed& to) {
    const Long size = to.lines * to.length;
    each(size, [&](const Long index) {
      Long line = index;
      const Word along = peel(line, to.length), channel = Planar ? line : along;
      const Corner corner = from.corner(Planar ? along : line);
      const T* const image = static_cast<const T*>(from.data) + corner.image * from.image_stride;
      Stages<T, M>::input(
          [&](int i, int j) {
            const Word y = corner.top + i, x = corner.left + j;
            const bool inside = channel < Word(from.channels) && from.holds(y, x);
            return inside ? widen(load(image + from.offset(channel, y, x))) : 0.0f;
          },
          [&](int p, T value) { store(static_cast<T*>(to.data) + p * size + index, value); });
    });
  }
};

template <class T, int M, bool Planar, bool Pool> struct OutputStage : Elementwise {
  static DEVICE void run(const Windows& tiles, const Transformed& from, const Images& to,
                         const Epilogue& epilogue) {
    const Long size = from.lines * from.length;
    each(size, [&](const Long index) {
      Long line = index;
      const Word along = peel(line, from.length);
      Word image = Planar ? along : line;
      if (image >= tiles.count) return;
      const int x = tiles.across.peel(image) * M, y = tiles.down.peel(image) * M;
      Stages<T, M>::template output<T, Planar, Pool>(
          [&](int p) { return load(static_cast<const float*>(from.data) + p * size + index); },
          image, Planar ? line : along, y, x, to, epilogue);
    });
  }
};

// A block's tiles: Down x Across in each of Count images. They read one patch of pixels, which
// shared memory holds as one plane for each chunk of channels, with a chunk to a slot.
//
// A row holds its columns by their remainder modulo M, and the pitches are padded, so that the same
// pixel of any eight neighbouring tiles lies in eight different groups of banks.
template <int M, int Count, int Down, int Across> struct Patch {
  static_assert(Across == 8 || Across == 4 || (Across == 2 && Down == 2));
  static constexpr int kImages = Count, kTiles = Count * Down * Across;
  static constexpr int kHeight = M * Down + 2, kWidth = M * Across + 2;
  static constexpr int kRowPitch = kWidth + (M == 4);
  static constexpr int kImagePitch = (kHeight * kRowPitch + 1) / 4 * 4 + 2;
  static constexpr int kSlots = (Count * kImagePitch + 3) / 8 * 8 + 4;

  static DEVICE constexpr int column_slot(int x) {
    return x % M * Across + least(x % M, 2) + x / M;
  }
  static DEVICE constexpr int slot(int image, int y, int x) {
    return image * kImagePitch + y * kRowPitch + column_slot(x);
  }

  static DEVICE Corner corner(unsigned tile) {
    return {tile / (Down * Across), int(tile / Across % Down * M), int(tile % Across * M)};
  }

  // The inverse of `slot`. A slot of padding gets an image past the last.
  static DEVICE Corner pixel(unsigned slot) {
    const int y = slot % kImagePitch / kRowPitch, at = slot % kImagePitch % kRowPitch;
    int x = 0;
#pragma unroll
    for (int phase = 0; phase < M; ++phase) {
      if (at >= column_slot(phase)) x = (at - column_slot(phase)) * M + phase;
    }
    return {y < kHeight && at < kWidth ? slot / kImagePitch : Count, y, x};
  }
};

// One position's operand, as a Tile with no padding: a plane for each chunk of the depth.
template <class Element, int Outer> struct PlanarTile {
  using T = Element;
  static constexpr bool kDepthMajor = true;
  static constexpr int kPitch = kChunk<T>;

  static DEVICE int offset(int outer, int depth) {
    return (depth / kPitch * Outer + outer) * kPitch + depth % kPitch;
  }
};

// Blocks are dealt by filters, then by patch, then by part of the channels.
struct Schedule {
  const void* weights;  // By tile of filters and step, each as it lies in shared memory.
  Long part_stride;
  Divisor filter_tiles, patches;
  int steps, part_steps, positions;
};

// The stages fused, for a patch of tiles and Filters filters. A step takes Chunks chunks of
// channels, and three steps are in flight: while one is multiplied, the next is transformed and the
// one after it is loaded.
template <class T, class Out, template <class, class, int, int> class Product, int M, class Shape,
          int Filters, int Chunks, bool Planar, bool Aligned, bool Pool>
struct Fused {
  using S = Stages<T, M>;
  static constexpr int kTiles = Shape::kTiles, kDepth = Chunks * kChunk<T>;
  static constexpr int kWarps = 8, kThreads = kWarps * kWarp;
  static constexpr int kInputs = S::kPositions * kTiles * kDepth;
  static constexpr int kWeights = S::kPositions * Filters * kDepth;
  static constexpr int kStage = kInputs + kWeights + Shape::kSlots * kDepth;
  static constexpr int kSharedBytes = 2 * kStage * sizeof(T);
  // The sums then pass through the same memory, kRound tiles at a time.
  static constexpr int kSumPitch = Filters + 8;
  static constexpr int kRound = S::kPositions * 16 * kSumPitch * 4 <= kSharedBytes ? 16 : 8;
  static_assert(S::kPositions * kRound * kSumPitch * 4 <= kSharedBytes);
  static_assert(kTiles * Chunks * 4 <= kThreads && kThreads % Chunks == 0);

  // Each warp keeps the sums of an equal share of the positions. Of F(4)'s 36, that is four, and
  // half the tiles of a fifth.
  struct Share {
    static constexpr int kWhole = S::kPositions / kWarps, kRest = S::kPositions % kWarps;
    static_assert(kRest == 0 || 2 * kRest == kWarps);
    template <int Rows>
    using Sums = Product<PlanarTile<T, kTiles>, PlanarTile<T, Filters>, Rows, Filters>;
    Sums<kTiles> whole[kWhole];
    Sums<kTiles / 2> half;

    // Calls visit(sums, position, first tile).
    template <class Visit> DEVICE void each(Visit visit) {
#pragma unroll
      for (int i = 0; i < kWhole; ++i) visit(whole[i], warp_index() * kWhole + i, 0);
      if constexpr (kRest > 0) {
        visit(half, kWarps * kWhole + warp_index() / 2, warp_index() % 2 * (kTiles / 2));
      }
    }
  };

  // `from` has a window for each patch, and counts the batch in runs of Shape::kImages.
  static DEVICE void run(const Windows& from, const Schedule& p, const Images& result,
                         const Epilogue& epilogue) {
    Word part = block_index();
    const int filter_tile = p.filter_tiles.peel(part);
    Corner origin = from.corner(p.patches.peel(part));
    origin.image *= Shape::kImages;
    const int first = part * p.part_steps, steps = least(p.part_steps, p.steps - first);
    const T* const weights =
        static_cast<const T*>(p.weights) + (Long(filter_tile) * p.steps + first) * kWeights;

    PatchLoader patch(from, origin, result.count);
    Share share;
#pragma unroll 1
    for (int step = -2; step < steps; ++step) {
      await_copies<0>();
      barrier();  // The last step's writes are visible, and its reads of the other halves are over.
      const bool loads = step + 2 < steps, transforms = step >= -1 && step + 1 < steps;
      if (loads) patch.fetch(patch_of(step + 2), (first + step + 2) * kDepth);
      if (transforms) copy_weights(weights_of(step + 1), weights + Long(step + 1) * kWeights);
      commit_copies();
      if (step >= 0) {
        share.each([&](auto& sums, int position, int tile) {
          // Never taken. Without a branch here, ptxas overlaps all the positions, and spills.
          if (Share::kRest > 0 && position >= p.positions) return;
          sums.template multiply<kDepth>(
              inputs_of(step) + position * kTiles * kDepth + tile * kChunk<T>,
              weights_of(step) + position * Filters * kDepth);
        });
      }
      if (loads) patch.deposit(patch_of(step + 2));
      if (transforms) transform(patch_of(step + 1), inputs_of(step + 1));
    }

    Images to = result;
    to.data = static_cast<Out*>(to.data) + part * p.part_stride;
    origin.top += from.pad_top, origin.left += from.pad_left;
    finish(share, origin, filter_tile * Filters, to, epilogue);
  }

 private:
  static DEVICE T* inputs_of(int step) {
    return reinterpret_cast<T*>(shared_memory()) + (step & 1) * kStage;
  }
  static DEVICE T* weights_of(int step) { return inputs_of(step) + kInputs; }
  static DEVICE T* patch_of(int step) { return weights_of(step) + kWeights; }

  // Loads each pixel of the patch once, however many tiles overlap on it.
  class PatchLoader {
    static constexpr bool kAsync = Aligned && kArch >= 80;
    static constexpr int kTurns = ceil_div(Shape::kSlots * Chunks, kThreads);
    const Windows& from;
    int offsets[kTurns];  // Negative for zeros.
    Chunk<T> held[kTurns];

    static DEVICE int slot(int i) { return (thread_index() + i * kThreads) / Chunks; }
    static DEVICE T* place(T* patch, int i) {
      return patch + (thread_index() % Chunks * Shape::kSlots + slot(i)) * kChunk<T>;
    }

   public:
    DEVICE PatchLoader(const Windows& windows, const Corner& origin, Word images) : from(windows) {
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        const Corner pixel = Shape::pixel(slot(i));
        const Word image = origin.image + pixel.image;
        const Word y = origin.top + pixel.top, x = origin.left + pixel.left;
        const bool inside = pixel.image < Shape::kImages && image < images && from.holds(y, x);
        offsets[i] = inside ? int(image * from.image_stride + from.offset(0, y, x)) : -1;
      }
    }

    DEVICE void fetch(T* patch, int depth) {
      const int channel = depth + thread_index() % Chunks * kChunk<T>;
      const T* const plane = static_cast<const T*>(from.data) + Long(channel) * from.channel_stride;
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        if (slot(i) >= Shape::kSlots) continue;
        const int count = offsets[i] < 0 ? 0 : from.channels - channel;
        const Run<T> run = {plane + most(offsets[i], 0), count, Planar ? from.channel_stride : 1};
        if constexpr (kAsync) cp_async(place(patch, i), run.first, run.count > 0);
        else held[i] = Aligned ? run.whole() : run.gather();
      }
    }

    DEVICE void deposit(T* patch) {
      if constexpr (!kAsync) {
#pragma unroll
        for (int i = 0; i < kTurns; ++i) {
          if (slot(i) < Shape::kSlots) store_vector(place(patch, i), held[i]);
        }
      }
    }
  };

  static DEVICE void copy_weights(T* to, const T* from) {
#pragma unroll
    for (int i = 0; i < kWeights; i += kThreads * kChunk<T>) {
      const int at = i + thread_index() * kChunk<T>;
      if (at >= kWeights) continue;
      if constexpr (kArch >= 80) cp_async(to + at, from + at, true);
      else store_vector(to + at, load_vector<kChunk<T>>(from + at));
    }
  }

  // A thread takes one word of channels of one tile, and a warp a chunk of eight tiles.
  static DEVICE void transform(const T* patch, T* inputs) {
    constexpr int kWord = 4 / sizeof(T);
    if (thread_index() >= kTiles * Chunks * 4) return;
    const Corner corner = Shape::corner(thread_index() / 4 % kTiles);
    const int slot = thread_index() / 4 / kTiles * Shape::kSlots +
                     Shape::slot(corner.image, corner.top, 0) + corner.left / M;
    const T* const first = patch + slot * kChunk<T> + thread_index() % 4 * kWord;
    Vector<T, kWord> words[S::kPositions];
#pragma unroll
    for (int p = 0; p < S::kPositions; ++p) {
      words[p] = load_vector<kWord>(first + Shape::slot(0, p / S::N, p % S::N) * kChunk<T>);
    }
#pragma unroll
    for (int e = 0; e < kWord; ++e) {
      S::input([&](int i, int j) { return widen(words[i * S::N + j].at[e]); },
               [&](int p, T value) { words[p].at[e] = value; });
    }
#pragma unroll
    for (int p = 0; p < S::kPositions; ++p) {
      store_vector(inputs + p * kTiles * kDepth + thread_index() * kWord, words[p]);
    }
  }

  static DEVICE void finish(Share& share, const Corner& origin, int first_filter,
                            const Images& to, const Epilogue& epilogue) {
    float* const staged = reinterpret_cast<float*>(shared_memory());
#pragma unroll
    for (int round = 0; round < kTiles / kRound; ++round) {
      barrier();  // Others may still be reading the operands, or the last round's sums, from here.
      share.each([&](const auto& sums, int position, unsigned first_tile) {
        sums.each([&](unsigned row, int filter, auto values) {
          const unsigned tile = first_tile + row;
          if (tile / kRound != round) return;
          store_vector(staged + (position * kRound + tile % kRound) * kSumPitch + filter, values);
        });
      });
      barrier();  // A tile's positions come from all warps.
#pragma unroll 1
      for (unsigned i = thread_index(); i < kRound * Filters; i += kThreads) {
        // For planar images a warp takes 4 tiles by 8 filters, whose rows fill whole sectors.
        const int tile = Planar ? i / 8 % kRound : i / Filters;
        const int filter = Planar ? i / (8 * kRound) * 8 + i % 8 : i % Filters;
        const Corner corner = Shape::corner(round * kRound + tile);
        const Word image = origin.image + corner.image;
        const int y = origin.top + corner.top, x = origin.left + corner.left;
        const int channel = first_filter + filter;
        if (image >= Word(to.count) || channel >= to.channels || x >= to.width) continue;
        S::template output<Out, Planar, Pool>(
            [&](int p) { return load(staged + (p * kRound + tile) * kSumPitch + filter); }, image,
            channel, y, x, to, epilogue);
      }
    }
  }
};
