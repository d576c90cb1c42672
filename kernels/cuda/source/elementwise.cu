// Passes over memory that surround the products: copies, epilogues, sums and splits.
#include <epilogue.cuh>

constexpr int kMaxRank = 6;

// Axes run from the fastest to the slowest. Strides are in bytes.
struct Transfer {
  void* target;
  const void* source;
  Long elements;
  Long sizes[kMaxRank], target_strides[kMaxRank], source_strides[kMaxRank];
  int rank;
};

template <int Bytes> struct Copy : Elementwise {
  using Unit = Vector<char, Bytes>;

  static DEVICE void run(const Transfer& p) {
    each(p.elements, [&](Long index) {
      char* to = static_cast<char*>(p.target);
      const char* from = static_cast<const char*>(p.source);
#pragma unroll
      for (int axis = 0; axis < kMaxRank; ++axis) {
        if (axis >= p.rank) continue;
        const Long at = axis + 1 == p.rank ? index : peel(index, p.sizes[axis]);
        to += at * p.target_strides[axis];
        from += at * p.source_strides[axis];
      }
      store(reinterpret_cast<Unit*>(to), load(reinterpret_cast<const Unit*>(from)));
    });
  }
};

// `parts` dense arrays of sums, whose channel changes every `plane` elements.
struct Partials {
  const void* sums;
  void* result;  // May be `sums` itself.
  Long elements, plane, channels;
  int parts;
};

// Adds the parts in a fixed order, so that results repeat, and applies the epilogue.
// Width divides the plane or, if that is 1, the channels.
template <class T, class Part, int Width> struct Finish : Elementwise {
  static DEVICE void run(const Partials& p, const Epilogue& epilogue) {
    each(p.elements / Width, [&](Long index) {
      const Long offset = index * Width;
      const Part* part = static_cast<const Part*>(p.sums) + offset;
      Vector<Sum<T>, Width> sums = {};
#pragma unroll 2
      for (int j = 0; j < p.parts; ++j, part += p.elements) {
        const auto terms = load_widened<Width>(part);
#pragma unroll
        for (int i = 0; i < Width; ++i) sums.at[i] += terms.at[i];
      }
      if (epilogue.bias) {
        const Long channel = offset / p.plane % p.channels;
#pragma unroll
        for (int i = 0; i < Width; ++i) {
          sums.at[i] += epilogue.bias_of<T>(channel + (p.plane == 1 ? i : 0));
        }
      }
      epilogue.emit(static_cast<T*>(p.result), offset, sums);
    });
  }
};

constexpr int kMaxTerms = 5, kMaxTotals = 3;

// A stack of row-major matrices. Strides are in elements.
struct Block {
  void* data;
  Long batch_stride, row_stride;

  template <class T> DEVICE T* at(Long matrix, Long row, Long column) const {
    return static_cast<T*>(data) + matrix * batch_stride + row * row_stride + column;
  }
};

// total[i] = the sum over j of signs[i * kMaxTerms + j] * term[j]. A total may be one of the terms.
struct Combination {
  Block terms[kMaxTerms], totals[kMaxTotals];
  int signs[kMaxTotals * kMaxTerms];
  int term_count, total_count;
  Long batch, rows, columns;
};

template <class T, int Width> struct Combine : Elementwise {
  static DEVICE void run(const Combination& p) {
    const Long per_row = p.columns / Width;
    each(p.batch * p.rows * per_row, [&](Long index) {
      const Long column = peel(index, per_row) * Width, row = peel(index, p.rows);
      const auto in = [&](const Block& b) { return b.at<T>(index, row, column); };
      Vector<T, Width> terms[kMaxTerms] = {};
#pragma unroll
      for (int j = 0; j < kMaxTerms; ++j) {
        if (j < p.term_count) terms[j] = load_vector<Width>(in(p.terms[j]));
      }
#pragma unroll
      for (int i = 0; i < kMaxTotals; ++i) {
        if (i >= p.total_count) continue;
        Vector<T, Width> total = {};
#pragma unroll
        for (int j = 0; j < kMaxTerms; ++j) {
#pragma unroll
          for (int e = 0; e < Width; ++e) {
            total.at[e] += p.signs[i * kMaxTerms + j] * terms[j].at[e];
          }
        }
        store_vector(in(p.totals[i]), total);
      }
    });
  }
};

struct Splitting {
  Block whole, heads, tails;
  Long batch, rows, columns;
};

// Floats as their TF32 heads and exact tails.
template <int Width> struct Split : Elementwise {
  static DEVICE void run(const Splitting& p) {
    const Long per_row = p.columns / Width;
    each(p.batch * p.rows * per_row, [&](Long index) {
      const Long column = peel(index, per_row) * Width, row = peel(index, p.rows);
      Vector<float, Width> heads, tails = load_vector<Width>(p.whole.at<float>(index, row, column));
#pragma unroll
      for (int e = 0; e < Width; ++e) {
        heads.at[e] = tf32_head(tails.at[e]);
        tails.at[e] -= heads.at[e];
      }
      store_vector(p.heads.at<float>(index, row, column), heads);
      store_vector(p.tails.at<float>(index, row, column), tails);
    });
  }
};

struct Delay {
  Long duration;
};

// Holds up its stream for some nanoseconds, while the host queues work behind it.
struct Wait {
  static constexpr int kThreads = 1, kSharedBytes = 0;

  static DEVICE void run(const Delay& p) {
    const Long start = nanoseconds();
    while (nanoseconds() - start < p.duration) {
    }
  }
};
