// Conversions, vector accesses and index arithmetic that every kernel uses.
#pragma once
#include <ptx.cuh>

template <class N> DEVICE constexpr N least(N a, N b) { return a < b ? a : b; }
template <class N> DEVICE constexpr N most(N a, N b) { return a < b ? b : a; }
template <class N> DEVICE constexpr N ceil_div(N a, N b) { return (a + b - 1) / b; }

DEVICE unsigned lane_index() { return thread_index() % kWarp; }
DEVICE unsigned warp_index() { return thread_index() / kWarp; }

DEVICE float widen(float value) { return value; }
DEVICE double widen(double value) { return value; }
DEVICE float widen(Half value) { return half_to_float(value.bits); }
DEVICE float widen(BFloat16 value) { return bit_cast<float>(Word(value.bits) << 16); }

// The bits of a float that TF32 has room for.
DEVICE float tf32_head(float value) { return bit_cast<float>(bit_cast<Word>(value) & 0xffffe000); }

// Rounds to nearest, ties to even.
template <class T> DEVICE T narrow(Sum<T> value) {
  if constexpr (kSame<T, Half>) {
    return {float_to_half(value)};
  } else if constexpr (!kSame<T, BFloat16>) {
    return value;
  } else if constexpr (kArch >= 80) {
    return {float_to_bfloat16(value)};
  } else {
    const Word bits = bit_cast<Word>(value);
    const Word rounded = value != value ? 0x7fff0000 : bits + 0x7fff + (bits >> 16 & 1);
    return {static_cast<unsigned short>(rounded >> 16)};
  }
}

template <int N, class T> DEVICE Vector<T, N> load_vector(const T* from) {
  return load(reinterpret_cast<const Vector<T, N>*>(from));
}

template <int N, class T> DEVICE void store_vector(T* to, const Vector<T, N>& value) {
  store(reinterpret_cast<Vector<T, N>*>(to), value);
}

template <int N, class T> DEVICE Vector<Sum<T>, N> load_widened(const T* from) {
  const Vector<T, N> stored = load_vector<N>(from);
  Vector<Sum<T>, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = widen(stored.at[i]);
  return values;
}

template <int N, class T> DEVICE void store_narrowed(T* to, const Vector<Sum<T>, N>& values) {
  Vector<T, N> stored;
#pragma unroll
  for (int i = 0; i < N; ++i) stored.at[i] = narrow<T>(values.at[i]);
  store_vector(to, stored);
}

// A divisor that the host has turned into a multiplication. Dividends are below 2^31.
struct Divisor {
  Word value, multiplier, shift;

  DEVICE Word quotient(Word n) const { return (multiply_high(n, multiplier) + n) >> shift; }

  // Takes the last digit off a mixed-radix index.
  DEVICE int peel(Word& index) const {
    const Word whole = index;
    index = quotient(whole);
    return whole - index * value;
  }
};

// Divisor::peel for indices of any size.
DEVICE Long peel(Long& index, Long radix) {
  const Long whole = index;
  index = whole / radix;
  return whole - index * radix;
}

// A program that needs no shared memory, and whose threads each visit some of `count` indices.
struct Elementwise {
  static constexpr int kThreads = 256, kSharedBytes = 0;

  template <class Visit> static DEVICE void each(Long count, Visit visit) {
    const Long step = Long(block_count()) * kThreads;
#pragma unroll 1
    for (Long i = Long(block_index()) * kThreads + thread_index(); i < count; i += step) visit(i);
  }
};
