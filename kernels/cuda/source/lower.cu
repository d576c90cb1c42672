// Writes windows out as a matrix: whole ones for im2col, and single columns of them for im2win.
#include <image.cuh>

// Dense (group, window, chunks), of which the first `depth` elements are not padding.
struct Lowered {
  void* data;
  Long threads;
  Divisor chunk_runs, window_runs;
  Word chunks, depth;
};

// A warp takes a run of 16 windows by 2 chunks from planar images, so that both its loads and its
// stores cover whole sectors. From channels-last images, lanes simply follow the chunks.
template <class T, class Source> struct Lower : Elementwise {
  static constexpr int kWindows = Source::kAcrossLines ? 16 : 1;
  static constexpr int kChunks = Source::kAcrossLines ? 2 : 1;

  static DEVICE void run(const Windows& from, const Lowered& to) {
    const Source source{from};
    each(to.threads, [&](Long index) {
      Word group = index / (kWindows * kChunks);
      const Word chunk = to.chunk_runs.peel(group) * kChunks + index % kChunks;
      const Word window = to.window_runs.peel(group) * kWindows + index / kChunks % kWindows;
      if (chunk >= to.chunks || window >= from.count) return;
      const Long place = (Long(group) * from.count + window) * to.chunks + chunk;
      store(static_cast<Chunk<T>*>(to.data) + place,
            read_chunk<T>(source, source.outer(group, window), chunk * kChunk<T>, to.depth));
    });
  }
};
