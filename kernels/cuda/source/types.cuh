// Element types and vectors. No CUDA header is included: they would double the compile time.
#pragma once

using Word = unsigned;
using Long = long long;

struct Half {
  unsigned short bits;
};

struct BFloat16 {
  unsigned short bits;
};

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

// The type in which sums of T are kept.
template <class T> struct SumOf {
  using Type = float;
};
template <> struct SumOf<double> {
  using Type = double;
};
template <class T> using Sum = typename SumOf<T>::Type;

// What one instruction loads or stores. Its address is a multiple of its size.
template <class T, int N> struct alignas(N * sizeof(T)) Vector {
  static_assert(N * sizeof(T) <= 16);
  T at[N];
};

// A chunk is the widest access: 16 bytes, or four banks of shared memory.
template <class T> constexpr int kChunk = 16 / sizeof(T);
template <class T> using Chunk = Vector<T, kChunk<T>>;

// A quad is the most elements whose sums still fit in one access.
template <class T> constexpr int kQuad = kChunk<Sum<T>>;

constexpr int kWarp = 32;
