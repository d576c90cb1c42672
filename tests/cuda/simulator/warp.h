// The instructions that a warp makes together, with the fragment layouts of the PTX manual.
#pragma once
#include <machine.h>

#include <cstdint>
#include <cstring>

namespace machine {

using Lanes = Registers* [32];

inline void shuffle(Lanes& lanes) {
  for (unsigned lane = 0; lane < 32; ++lane) {
    const unsigned source = lane + lanes[lane]->a[1];
    lanes[lane]->b[0] = lanes[source < 32 ? source : lane]->a[0];
  }
}

// Lane 8j + r brings row r of matrix j. Lane l leaves with elements 2 (l % 4) and the next, of row
// l / 4 or, transposed, of that column.
inline void ldmatrix(Lanes& lanes, bool transpose) {
  uint16_t matrices[4][8][8];
  for (int lane = 0; lane < 32; ++lane) memcpy(matrices[lane / 8][lane % 8], lanes[lane]->a, 16);
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2, first = lane % 4 * 2;
    for (int j = 0; j < 4; ++j) {
      const auto& m = matrices[j];
      const unsigned low = transpose ? m[first][group] : m[group][first];
      const unsigned high = transpose ? m[first + 1][group] : m[group][first + 1];
      lanes[lane]->a[j] = low | high << 16;
    }
  }
}

// Element i of a fragment. TF32 ignores the 13 low bits of a word.
template <Collective Kind> double element(const unsigned* words, int i) {
  if (Kind == kMmaTf32) return __builtin_bit_cast(float, words[i] & 0xffffe000);
  const uint16_t bits = words[i / 2] >> 16 * (i % 2);
  if (Kind == kMmaBFloat16) return __builtin_bit_cast(float, unsigned(bits) << 16);
  return float(__builtin_bit_cast(_Float16, bits));
}

// The manual leaves the rounding of sums open. GPUs are reported to truncate after each block of 4
// TF32 or 8 half products, or more, which is the worst case and so the one taken here.
template <Collective Kind> void mma(Lanes& lanes) {
  constexpr bool kTf32 = Kind == kMmaTf32;
  constexpr int kDepth = kTf32 || Kind == kMmaTuring ? 8 : 16, kBlock = kTf32 ? 4 : 8;
  double a[16][kDepth], b[kDepth][8], c[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2, member = lane % 4;
    const Registers& r = *lanes[lane];
    for (int i = 0; i < kDepth / 2; ++i) {
      const int row = group + 8 * (kTf32 ? i % 2 : i / 2 % 2);
      const int column = kTf32 ? member + 4 * (i / 2) : member * 2 + (i & 1) + 8 * (i / 4);
      a[row][column] = element<Kind>(r.a, i);
    }
    for (int i = 0; i < kDepth / 4; ++i) {
      b[kTf32 ? member + 4 * i : member * 2 + (i & 1) + 8 * (i / 2)][group] = element<Kind>(r.b, i);
    }
    for (int i = 0; i < 4; ++i) c[group + 8 * (i / 2)][member * 2 + (i & 1)] = r.sums[i];
  }
  using Row = double __attribute__((vector_size(64), aligned(8)));
  using Bits = uint64_t __attribute__((vector_size(64)));
  constexpr uint64_t kFloatBits = ~0ul << 29;
  for (int row = 0; row < 16; ++row) {
    Row& sums = *reinterpret_cast<Row*>(c[row]);
    for (int k = 0; k < kDepth; ++k) {
      sums += a[row][k] * *reinterpret_cast<Row*>(b[k]);
      if ((k + 1) % kBlock == 0) sums = Row(Bits(sums) & kFloatBits);
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      lanes[lane]->sums[i] = c[(lane >> 2) + 8 * (i / 2)][lane % 4 * 2 + (i & 1)];
    }
  }
}

inline void perform(Collective kind, Lanes& lanes) {
  switch (kind) {
    case kShuffle: return shuffle(lanes);
    case kLdmatrix: return ldmatrix(lanes, false);
    case kLdmatrixTrans: return ldmatrix(lanes, true);
    case kMmaTuring: return mma<kMmaTuring>(lanes);
    case kMmaHalf: return mma<kMmaHalf>(lanes);
    case kMmaBFloat16: return mma<kMmaBFloat16>(lanes);
    case kMmaTf32: return mma<kMmaTf32>(lanes);
  }
}

}  // namespace machine
