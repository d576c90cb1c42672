// Every instruction that is not plain C++, each behind a wrapper with no logic of its own.
//
// The simulator in the tests replaces this file and no other. So that it sees every access, kernels
// never dereference a pointer to global or shared memory: they call load and store.
#pragma once
#include <types.cuh>

#define DEVICE __device__ __forceinline__
#define OUTLINED __device__ __noinline__

constexpr int kArch = __CUDA_ARCH__ / 10;

// Grids and blocks have one axis, which alone reaches 2^31 - 1 blocks.
DEVICE unsigned thread_index() { return threadIdx.x; }
DEVICE unsigned block_index() { return blockIdx.x; }
DEVICE unsigned block_count() { return gridDim.x; }

DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char dynamic_shared_memory[];
  return dynamic_shared_memory;
}

template <class To, class From> DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Vectors move as whole words, or the compiler would split those of 16-bit elements. The words are
// read one by one: a bit_cast straight from memory loses the alignment, and loads single bytes.
template <class V> DEVICE V load(const V* from) {
  if constexpr (sizeof(V) == 16) {
    const uint4* const words = reinterpret_cast<const uint4*>(from);
    return bit_cast<V>(Vector<Word, 4>{words->x, words->y, words->z, words->w});
  } else if constexpr (sizeof(V) == 8) {
    const uint2* const words = reinterpret_cast<const uint2*>(from);
    return bit_cast<V>(Vector<Word, 2>{words->x, words->y});
  } else if constexpr (sizeof(V) == 4) {
    const Word word = *reinterpret_cast<const Word*>(from);
    return bit_cast<V>(word);
  } else {
    return *from;
  }
}

template <class V> DEVICE void store(V* to, const V& value) {
  if constexpr (sizeof(V) == 16) *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(value);
  else if constexpr (sizeof(V) == 8) *reinterpret_cast<uint2*>(to) = bit_cast<uint2>(value);
  else if constexpr (sizeof(V) == 4) *reinterpret_cast<Word*>(to) = bit_cast<Word>(value);
  else *to = value;
}

DEVICE void barrier() { __syncthreads(); }

// The value of lane + distance, or the caller's own where there is no such lane.
DEVICE Word shuffle_down(Word value, int distance) {
  return __shfl_down_sync(0xffffffffu, value, distance);
}

DEVICE Word multiply_high(Word a, Word b) { return __umulhi(a, b); }

DEVICE Long nanoseconds() {
  Long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

DEVICE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// sm_80 and later.
DEVICE unsigned short float_to_bfloat16(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// sm_80 and later.
DEVICE Word float_to_tf32(float value) {
  Word bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

DEVICE Word shared_address(const void* pointer) {
  return static_cast<Word>(__cvta_generic_to_shared(pointer));
}

// sm_80 and later. Starts to copy a chunk to shared memory, or to zero it without reading `from`.
// L2 fetches the whole line, the rest of which the next steps along the depth will ask for.
DEVICE void cp_async(void* to, const void* from, bool read) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(read ? 16 : 0)
               : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest Pending groups of the calling thread, and of no other thread.
template <int Pending> DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Lanes 8j to 8j + 7 name the rows, a chunk each, of the matrix that goes to word j.
template <bool Transpose> DEVICE void ldmatrix(Word (&to)[4], const void* row) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// sums += a b, where a has 16 rows, b has 8 columns, and the depth is one chunk of float16.
DEVICE void mma_turing(float (&sums)[4], Word a0, Word a1, Word b0) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(b0));
}

// sm_80 and later. The same with a depth of two chunks of T, where float stands for TF32.
template <class T> DEVICE void mma(float (&sums)[4], const Word (&a)[4], Word b0, Word b1) {
#define MMA(shape, type)                                                          \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "    \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"  \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, Half>) MMA("m16n8k16", "f16");
  else if constexpr (kSame<T, BFloat16>) MMA("m16n8k16", "bf16");
  else MMA("m16n8k8", "tf32");
#undef MMA
}
