// Batches of small products, whose sizes are known at compile time.
//
// These are bound by memory, so a block moves all its matrices with coalesced accesses, through
// shared memory, whatever the size of the team of threads that then multiplies each one.
#include <epilogue.cuh>

// Strides are in elements.
struct Stack {
  void* data;
  Long batch_stride, line_stride;
  int dense;  // No gaps, and an address that is a multiple of 16.
};

struct Batch {
  Stack a, b, c;
  Word products;
};

// A block's Teams matrices of one operand, each of Lines contiguous lines. In shared memory, lines
// and matrices are an odd number of elements apart, which spreads any column over the banks.
template <class T, int Lines, int Length, int Teams, int Threads> struct Slab {
  static constexpr int kElements = Lines * Length;
  static constexpr int kPitch = Length | 1, kSpacing = Lines * kPitch | 1, kSize = Teams * kSpacing;

  static DEVICE int place(unsigned element) {
    const unsigned matrix = element / kElements, inside = element % kElements;
    return matrix * kSpacing + inside / Length * kPitch + inside % Length;
  }

  // Whether this block's matrices can move as whole vectors. The last block's may be too few.
  template <int Width> static DEVICE bool moves_whole(const Stack& stack, int matrices) {
    return Teams * kElements % Width == 0 && stack.dense && matrices == Teams;
  }

  static constexpr int kChunks = Teams * kElements / kChunk<T>;
  static constexpr int kSlots = most(1, ceil_div(kChunks, Threads));
  Chunk<T> held[kSlots];

  // Only starts the loads, so that those of both operands are in flight together.
  DEVICE void fetch(const Stack& stack, Long first, int matrices) {
    if (!moves_whole<kChunk<T>>(stack, matrices)) return;
    const T* const from = static_cast<const T*>(stack.data) + first * kElements;
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const int chunk = thread_index() + i * Threads;
      if (chunk < kChunks) held[i] = load_vector<kChunk<T>>(from + chunk * kChunk<T>);
    }
  }

  DEVICE void deposit(Sum<T>* slab, const Stack& stack, Long first, int matrices) const {
    if (moves_whole<kChunk<T>>(stack, matrices)) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        const int chunk = thread_index() + i * Threads;
#pragma unroll
        for (int e = 0; e < kChunk<T>; ++e) {
          if (chunk < kChunks) store(slab + place(chunk * kChunk<T> + e), widen(held[i].at[e]));
        }
      }
      return;
    }
    const T* const from = static_cast<const T*>(stack.data) + first * stack.batch_stride;
#pragma unroll 4
    for (unsigned i = thread_index(); i < matrices * kElements; i += Threads) {
      const unsigned matrix = i / kElements, line = i % kElements / Length;
      const Long offset = matrix * stack.batch_stride + line * stack.line_stride + i % Length;
      store(slab + place(i), widen(load(from + offset)));
    }
  }

  template <int Width>
  static DEVICE void write(const Sum<T>* slab, T* to, int matrices, const Epilogue& epilogue) {
#pragma unroll 1
    for (unsigned i = thread_index() * Width; i < matrices * kElements; i += Threads * Width) {
      Vector<Sum<T>, Width> sums;
#pragma unroll
      for (int e = 0; e < Width; ++e) {
        sums.at[e] = load(slab + place(i + e)) + epilogue.bias_of<T>((i + e) % Length);
      }
      epilogue.emit(to, i, sums);
    }
  }
};

// A team is Down x Across threads, whose rows and columns of the result are interleaved.
template <class T, int M, int N, int K, bool TransA, bool TransB, int Down, int Across, int Teams>
struct SmallProducts {
  static constexpr int kTeam = Down * Across, kThreads = kTeam * Teams;
  static constexpr int kRows = ceil_div(M, Down), kColumns = ceil_div(N, Across);
  using A = Slab<T, TransA ? K : M, TransA ? M : K, Teams, kThreads>;
  using B = Slab<T, TransB ? N : K, TransB ? K : N, Teams, kThreads>;
  using C = Slab<T, M, N, Teams, kThreads>;
  static constexpr int kSharedBytes = most(A::kSize + B::kSize, C::kSize) * sizeof(Sum<T>);

  static DEVICE void run(const Batch& p, const Epilogue& epilogue) {
    Sum<T>* const slabs = reinterpret_cast<Sum<T>*>(shared_memory());
    const Long first = Long(block_index()) * Teams;
    const int matrices = least<Long>(Teams, p.products - first);
    A a;
    B b;
    a.fetch(p.a, first, matrices);
    b.fetch(p.b, first, matrices);
    a.deposit(slabs, p.a, first, matrices);
    b.deposit(slabs + A::kSize, p.b, first, matrices);
    barrier();  // A team multiplies what other threads have loaded.

    const int team = thread_index() / kTeam;
    const int top = thread_index() % kTeam / Across, left = thread_index() % Across;
    Sum<T> sums[kRows][kColumns] = {};
    if (team < matrices) {
      multiply(sums, slabs + team * A::kSpacing, slabs + A::kSize + team * B::kSpacing, top, left);
    }
    barrier();  // The results take the place of operands that others may still be reading.

#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const int row = top + i * Down, column = left + j * Across;
        if (row < M && column < N) {
          store(slabs + team * C::kSpacing + row * C::kPitch + column, sums[i][j]);
        }
      }
    }
    barrier();  // A thread stores results of other teams.

    T* const c = static_cast<T*>(p.c.data) + first * C::kElements;
    if (C::template moves_whole<kQuad<T>>(p.c, matrices)) {
      C::template write<kQuad<T>>(slabs, c, matrices, epilogue);
    } else {
      C::template write<1>(slabs, c, matrices, epilogue);
    }
  }

 private:
  // Rows and columns past the edge repeat the last one, and are not stored.
  static DEVICE void multiply(Sum<T> (&sums)[kRows][kColumns], const Sum<T>* a, const Sum<T>* b,
                              int top, int left) {
#pragma unroll 4
    for (int k = 0; k < K; ++k) {
      Sum<T> across[kColumns];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const int column = least(left + j * Across, N - 1);
        across[j] = load(b + (TransB ? column * B::kPitch + k : k * B::kPitch + column));
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int row = least(top + i * Down, M - 1);
        const Sum<T> down = load(a + (TransA ? k * A::kPitch + row : row * A::kPitch + k));
#pragma unroll
        for (int j = 0; j < kColumns; ++j) sums[i][j] += down * across[j];
      }
    }
  }
};
