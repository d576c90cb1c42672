// Vectors of the instruction set being compiled. Everything else is written against this file.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels/cpu/native/catalog.h"
#include "kernels/cpu/native/threads.h"

#define KP_INLINE inline __attribute__((always_inline))
#define KP_LAMBDA __attribute__((always_inline))
#define KP_UNROLL _Pragma("GCC unroll 32")

namespace kp::KP_ISA {

#if defined(__AVX512F__)
constexpr InstructionSet kIsa = instruction_set("avx512");
#elif defined(__AVX2__)
constexpr InstructionSet kIsa = instruction_set("avx2");
#elif defined(__aarch64__)
constexpr InstructionSet kIsa = instruction_set("neon");
#else
constexpr InstructionSet kIsa = instruction_set("sse2");
#endif
constexpr int kVectorBytes = kIsa.vector_bytes, kRegisters = kIsa.registers;

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
  typedef T unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class To, class From>
KP_INLINE To bit_cast(const From& from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
KP_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// Keeps the compiler from loading a value anew for each of its uses.
template <class V>
KP_INLINE V in_register(V value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#endif
  return value;
}

// Hides where a pointer or integer came from. GCC otherwise works out all that derives from it ahead
// of the loop, and runs out of registers.
template <class Word>
KP_INLINE Word opaque(Word value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
KP_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from);
}

template <class T>
KP_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = value;
}

// The first `count` lanes of a vector, or all if there are more. Memory past them is not touched,
// and the other lanes load as zero.
template <class T>
class Part {
 public:
  KP_INLINE explicit Part(Index count) : count_(int(std::min<Index>(count, kLanes<T>))) {}

  KP_INLINE Vec<T> load(const T* from) const {
    show_sanitizer(from);
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask(), from);
    else return _mm512_maskz_loadu_pd(mask(), from);
#else
    if (__builtin_expect(count_ == kLanes<T>, 1)) return KP_ISA::load(from);
#if defined(__AVX2__)
    const __m256i words = _mm256_set1_epi32(count_ * int(sizeof(T) / 4));
    const __m256i mask = _mm256_cmpgt_epi32(words, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    return Vec<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
#else
    if constexpr (sizeof(T) == 8) return Vec<T>{from[0], 0};
    else return Vec<T>{count_ > 0 ? from[0] : 0, count_ > 1 ? from[1] : 0, count_ > 2 ? from[2] : 0, 0};
#endif
#endif
  }

  KP_INLINE void store(T* to, Vec<T> value) const {
    show_sanitizer(to);
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, mask(), value);
    else _mm512_mask_storeu_pd(to, mask(), value);
#else
    if (__builtin_expect(count_ == kLanes<T>, 1)) KP_ISA::store(to, value);
    else store_some(to, value, count_);
#endif
  }

 private:
  KP_INLINE unsigned mask() const { return (1u << count_) - 1; }

  // AddressSanitizer does not see masked instructions.
  KP_INLINE void show_sanitizer([[maybe_unused]] const volatile T* at) const {
#ifdef __SANITIZE_ADDRESS__
    if (count_ > 0) [[maybe_unused]] const T ends[] = {at[0], at[count_ - 1]};
#endif
  }

  // In halving pieces: AVX2's masked store is microcoded on AMD processors.
  __attribute__((noinline)) static void store_some(T* to, Vec<T> value, int count) {
    const T* from = reinterpret_cast<const T*>(&value);
    KP_UNROLL for (int piece = kLanes<T> / 2; piece; piece /= 2) {
      if (!(count & piece)) continue;
      std::memcpy(to, from, piece * sizeof(T));
      to += piece, from += piece;
    }
  }

  int count_;
};

// Part's interface, for a vector that is known to be whole.
template <class T>
struct Whole {
  KP_INLINE Vec<T> load(const T* from) const { return KP_ISA::load(from); }
  KP_INLINE void store(T* to, Vec<T> value) const { KP_ISA::store(to, value); }
};

// Calls body(offset, part) for each vector of `count` elements.
template <class T, class Body>
KP_INLINE void each_vector(Index count, const Body& body) {
  Index at = 0;
  for (; at + kLanes<T> <= count; at += kLanes<T>) body(at, Whole<T>{});
  if (at < count) body(at, Part<T>(count - at));
}

template <class T>
KP_INLINE void copy(T* to, const T* from, Index count) {
  each_vector<T>(count, [&](Index i, auto part) KP_LAMBDA { part.store(to + i, part.load(from + i)); });
}

template <class T>
KP_INLINE void zero(T* to, Index count) {
  each_vector<T>(count, [&](Index i, auto part) KP_LAMBDA { part.store(to + i, Vec<T>{}); });
}

// Lane i of the result is lane Pick::lane(i) of a followed by b.
template <class Pick, class V, int... I>
KP_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(I)...});
#endif
}

template <class Pick, class V>
KP_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

// Of each pair of neighbouring runs of Width lanes, takes the first (or second) from a, then b.
template <int Lanes, int Width, int Second>
struct Interleave {
  static constexpr int lane(int i) { return (i & Width ? Lanes + i - Width : i) + Second * Width; }
};

// Transposes the square that the vectors form, by swapping ever smaller off-diagonal blocks.
template <class T, int Width = kLanes<T> / 2>
KP_INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
  KP_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i & Width) continue;
    const Vec<T> a = rows[i], b = rows[i + Width];
    rows[i] = shuffle<Interleave<kLanes<T>, Width, 0>>(a, b);
    rows[i + Width] = shuffle<Interleave<kLanes<T>, Width, 1>>(a, b);
  }
  if constexpr (Width > 1) transpose<T, Width / 2>(rows);
}

// Lane i of the result is the sum of the lanes of rows[i]. The rows are overwritten.
template <class T, int Width = kLanes<T> / 2>
KP_INLINE Vec<T> lane_sums(Vec<T>* rows) {
  KP_UNROLL for (int i = 0; i < Width; ++i) {
    const Vec<T> a = rows[i], b = rows[i + Width];
    rows[i] = shuffle<Interleave<kLanes<T>, Width, 0>>(a, b) +
              shuffle<Interleave<kLanes<T>, Width, 1>>(a, b);
  }
  if constexpr (Width > 1) return lane_sums<T, Width / 2>(rows);
  else return rows[0];
}

// Lane i of the result is lane picks[i] of `value`.
template <class V, class Picks>
KP_INLINE V permute(V value, Picks picks) {
#ifdef __clang__
  V result;
  for (unsigned i = 0; i < sizeof(V) / sizeof(value[0]); ++i) result[i] = value[picks[i]];
  return result;
#else
  return __builtin_shuffle(value, picks);
#endif
}

// Calls body(std::integral_constant<int, value>), for a value from 1 to Most.
template <int Most, class Body>
KP_INLINE void with_constant(Index value, const Body& body) {
  if constexpr (Most > 1)
    if (value < Most) return with_constant<Most - 1>(value, body);
  body(std::integral_constant<int, Most>{});
}

KP_INLINE void prefetch_to_l1(const void* address) { __builtin_prefetch(address, 0, 3); }
KP_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace kp::KP_ISA
