// The four ways in which a warp multiplies tiles in shared memory: Simt, Mma, Tf32 and Tf32x3.
//
// Each holds Rows x Columns sums in registers, starts at zero, and has:
//   multiply<Depth>(a, b)   adds a product; a and b point at the warp's first row and column
//   each(visit)             calls visit(row, column, vector of sums along the row) for its share
#pragma once
#include <tile.cuh>

// One lane's values of an operand, for a quad of depths. Lanes lanes share the outer axis, in the
// order that lets each read whole quads from different banks.
template <class Tile, int Count, int Lanes> struct SimtFragment {
  using T = typename Tile::T;
  static constexpr int kStep = kQuad<T>, kWidth = Tile::kDepthMajor ? 1 : kStep;
  static_assert(Count % kWidth == 0);
  Sum<T> at[Count][kStep];

  static DEVICE int outer(int lane, int i) {
    return (i / kWidth * Lanes + lane) * kWidth + i % kWidth;
  }

  DEVICE SimtFragment(const T* tile, int lane, int depth) {
#pragma unroll
    for (int i = 0; i < Count; i += kWidth) {
#pragma unroll
      for (int d = 0; d < kWidth; ++d) {
        const auto quad = load_widened<kStep>(tile + Tile::offset(outer(lane, i), depth + d));
#pragma unroll
        for (int e = 0; e < kStep; ++e) (Tile::kDepthMajor ? at[i][e] : at[i + e][d]) = quad.at[e];
      }
    }
  }
};

// Ordinary multiply-adds, by 4 x 8 lanes.
template <class TileA, class TileB, int Rows, int Columns> struct Simt {
  using T = typename TileA::T;
  static constexpr int kRows = Rows / 4, kColumns = Columns / 8;
  using A = SimtFragment<TileA, kRows, 4>;
  using B = SimtFragment<TileB, kColumns, 8>;
  Sum<T> sums[kRows][kColumns] = {};

  template <int Depth> DEVICE void multiply(const T* a_tile, const T* b_tile) {
#pragma unroll 2
    for (int depth = 0; depth < Depth; depth += A::kStep) {
      const A a(a_tile, lane_index() / 8, depth);
      const B b(b_tile, lane_index() % 8, depth);
#pragma unroll
      for (int d = 0; d < A::kStep; ++d) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
#pragma unroll
          for (int j = 0; j < kColumns; ++j) sums[i][j] += a.at[i][d] * b.at[j][d];
        }
      }
    }
  }

  template <class Visit> DEVICE void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; j += B::kWidth) {
        Vector<Sum<T>, B::kWidth> values;
#pragma unroll
        for (int e = 0; e < B::kWidth; ++e) values.at[e] = sums[i][j + e];
        visit(A::outer(lane_index() / 8, i), B::outer(lane_index() % 8, j), values);
      }
    }
  }
};

// 16 outer indices by two chunks of depth, as mma takes them. A word holds a quarter: 8 indices by
// one chunk. For A, the four words are one operand; for B, each pair is one.
template <class Tile, bool IsA> struct MmaFragment {
  using T = typename Tile::T;
  Word words[4];

  static DEVICE int quarter(int word, int outer, int depth) {
    const int lower = IsA ? word % 2 : word / 2, deeper = IsA ? word / 2 : word % 2;
    return Tile::offset(outer + 8 * lower, depth + kChunk<T> * deeper);
  }

  DEVICE void read(const T* tile, int outer, int depth) {
    const int lane = lane_index();
    if constexpr (Tile::kDepthMajor || sizeof(T) == 2) {
      const int row = quarter(lane / 8, outer, depth) + lane % 8 * Tile::kPitch;
      ldmatrix<!Tile::kDepthMajor>(words, tile + row);
    } else {  // ldmatrix transposes 16-bit elements only.
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        words[j] = bit_cast<Word>(load(tile + quarter(j, outer + lane / 4, depth + lane % 4)));
      }
    }
  }
};

// What the tensor-core products share. Precision has `Operand`, which it makes from a fragment's
// words, and `accumulate`, which multiplies A by one half of B.
template <class Precision, class TileA, class TileB, int Rows, int Columns> struct TensorProduct {
  using T = typename TileA::T;
  using Operand = typename Precision::Operand;
  static_assert(Rows % 16 == 0 && Columns % 16 == 0);
  static constexpr int kRows = Rows / 16, kColumns = Columns / 8;
  float sums[kRows][kColumns][4] = {};

  template <int Depth> DEVICE void multiply(const T* a_tile, const T* b_tile) {
#pragma unroll
    for (int depth = 0; depth < Depth; depth += 2 * kChunk<T>) {
      Operand a[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) a[i] = operand<TileA, true>(a_tile, 16 * i, depth);
#pragma unroll
      for (int j = 0; j < kColumns; j += 2) {
        const Operand b = operand<TileB, false>(b_tile, 8 * j, depth);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          Precision::accumulate(sums[i][j], a[i], b, 0);
          Precision::accumulate(sums[i][j + 1], a[i], b, 2);
        }
      }
    }
  }

  template <class Visit> DEVICE void each(Visit visit) const {
    const int row = lane_index() / 4, column = lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const float(&s)[4] = sums[i][j];
        visit(16 * i + row, 8 * j + column, Vector<float, 2>{s[0], s[1]});
        visit(16 * i + row + 8, 8 * j + column, Vector<float, 2>{s[2], s[3]});
      }
    }
  }

 private:
  template <class Tile, bool IsA>
  static DEVICE Operand operand(const T* tile, int outer, int depth) {
    MmaFragment<Tile, IsA> fragment;
    fragment.read(tile, outer, depth);
    Operand made;
#pragma unroll
    for (int j = 0; j < 4; ++j) made.set(j, fragment.words[j]);
    return made;
  }
};

// One mma for each product: of half types as they are, or of floats rounded to TF32.
template <class T> struct SinglePrecision {
  struct Operand {
    Word words[4];

    DEVICE void set(int j, Word word) {
      if constexpr (kSame<T, float>) words[j] = float_to_tf32(bit_cast<float>(word));
      else words[j] = word;
    }
  };

  static DEVICE void accumulate(float (&sums)[4], const Operand& a, const Operand& b, int j) {
    if constexpr (kArch >= 80) {
      mma<T>(sums, a.words, b.words[j], b.words[j + 1]);
    } else {
      static_assert(kSame<T, Half>, "Turing's tensor cores take float16 alone");
      mma_turing(sums, a.words[0], a.words[1], b.words[j]);
      mma_turing(sums, a.words[2], a.words[3], b.words[j + 1]);
    }
  }
};

// A float is its TF32 head plus an exact tail. Of the four products, tail x tail is below 2^-20 of
// the whole and is dropped, as are the bits of a tail that TF32 has no room for.
struct SplitPrecision {
  struct Operand {
    Word heads[4], tails[4];

    DEVICE void set(int j, Word word) {
      heads[j] = bit_cast<Word>(tf32_head(bit_cast<float>(word)));
      tails[j] = bit_cast<Word>(bit_cast<float>(word) - bit_cast<float>(heads[j]));
    }
  };

  static DEVICE void accumulate(float (&sums)[4], const Operand& a, const Operand& b, int j) {
    mma<float>(sums, a.tails, b.heads[j], b.heads[j + 1]);
    mma<float>(sums, a.heads, b.tails[j], b.tails[j + 1]);
    mma<float>(sums, a.heads, b.heads[j], b.heads[j + 1]);
  }
};

template <class TileA, class TileB, int Rows, int Columns>
struct Mma : TensorProduct<SinglePrecision<typename TileA::T>, TileA, TileB, Rows, Columns> {};

template <class TileA, class TileB, int Rows, int Columns>
struct Tf32 : TensorProduct<SinglePrecision<float>, TileA, TileB, Rows, Columns> {};

// Tensor cores truncate their sums, an error that grows with the depth and not with its root. So
// they sum one tile at a time, and ordinary additions, which round, join the tiles.
template <class TileA, class TileB, int Rows, int Columns>
struct Tf32x3 : TensorProduct<SplitPrecision, TileA, TileB, Rows, Columns> {
  using Base = TensorProduct<SplitPrecision, TileA, TileB, Rows, Columns>;

  template <int Depth> DEVICE void multiply(const float* a_tile, const float* b_tile) {
    Base part;
    part.template multiply<Depth>(a_tile, b_tile);
#pragma unroll
    for (int i = 0; i < Base::kRows; ++i) {
#pragma unroll
      for (int j = 0; j < Base::kColumns; ++j) {
#pragma unroll
        for (int e = 0; e < 4; ++e) this->sums[i][j][e] += part.sums[i][j][e];
      }
    }
  }
};
