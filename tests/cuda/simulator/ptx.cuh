// The host's version of the back end's ptx.cuh, found first on the include path.
#pragma once
#include <machine.h>
#include <types.cuh>

#define DEVICE inline
#define OUTLINED __attribute__((noinline))
#define __global__
#define __launch_bounds__(threads, blocks)
// Each use is then a call from a place of its own, by which the machine tells instructions apart.
#define INSTRUCTION inline __attribute__((always_inline))

constexpr int kArch = SIMULATED_ARCH;

inline float exp(float v) { return __builtin_expf(v); }
inline double exp(double v) { return __builtin_exp(v); }
inline float erfc(float v) { return __builtin_erfcf(v); }
inline double erfc(double v) { return __builtin_erfc(v); }

inline unsigned thread_index() { return machine::position.thread; }
inline unsigned block_index() { return machine::position.block; }
inline unsigned block_count() { return machine::position.blocks; }
inline char* shared_memory() { return reinterpret_cast<char*>(machine::kSharedBase); }

template <class To, class From> inline To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

template <class V> INSTRUCTION V load(const V* from) {
  return *static_cast<const V*>(machine::access(from, sizeof(V), false));
}

template <class V> INSTRUCTION void store(V* to, const V& value) {
  *static_cast<V*>(machine::access(to, sizeof(V), true)) = value;
}

inline void barrier() { machine::barrier(); }

inline Word shuffle_down(Word value, int distance) {
  machine::Registers registers = {{value, Word(distance)}};
  machine::collective(machine::kShuffle, registers);
  return registers.b[0];
}

inline Word multiply_high(Word a, Word b) { return static_cast<unsigned long>(a) * b >> 32; }
inline Long nanoseconds() { return machine::tick(); }
inline float half_to_float(unsigned short bits) { return bit_cast<_Float16>(bits); }
inline unsigned short float_to_half(float v) { return bit_cast<unsigned short>(_Float16(v)); }

inline unsigned short float_to_bfloat16(float value) {
  const Word bits = bit_cast<Word>(value), kept = bits >> 16, rest = bits & 0xffff;
  return value != value ? 0x7fff : kept + (rest > 0x8000 || (rest == 0x8000 && kept % 2));
}

// To nearest, with ties away from zero.
inline Word float_to_tf32(float value) {
  return value != value ? 0x7fffe000 : (bit_cast<Word>(value) + 0x1000) & 0xffffe000;
}

INSTRUCTION void cp_async(void* to, const void* from, bool read) {
  machine::cp_async(to, from, read);
}
inline void cp_async_commit() { machine::cp_async_commit(); }
template <int Pending> inline void cp_async_wait() { machine::cp_async_wait(Pending); }

template <bool Transpose> INSTRUCTION void ldmatrix(Word (&to)[4], const void* row) {
  machine::Registers registers;
  __builtin_memcpy(registers.a, machine::access(row, 16, false), 16);
  machine::collective(Transpose ? machine::kLdmatrixTrans : machine::kLdmatrix, registers);
  __builtin_memcpy(to, registers.a, 16);
}

inline void multiply_fragments(machine::Collective kind, float (&sums)[4], machine::Registers r) {
  __builtin_memcpy(r.sums, sums, 16);
  machine::collective(kind, r);
  __builtin_memcpy(sums, r.sums, 16);
}

inline void mma_turing(float (&sums)[4], Word a0, Word a1, Word b0) {
  multiply_fragments(machine::kMmaTuring, sums, {{a0, a1}, {b0}});
}

template <class T> inline void mma(float (&sums)[4], const Word (&a)[4], Word b0, Word b1) {
  using namespace machine;
  const Collective kind = kSame<T, Half> ? kMmaHalf : kSame<T, BFloat16> ? kMmaBFloat16 : kMmaTf32;
  multiply_fragments(kind, sums, {{a[0], a[1], a[2], a[3]}, {b0, b1}});
}

// Calls a kernel as a driver does: with one pointer to each argument.
template <class... P> void call_with(void (*kernel)(P...), void** arguments) {
  struct InOrder {
    InOrder(void (*kernel)(P...), P... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<P*>(*arguments++)...};
}
