// The instructions that multiply pairs of 16-bit numbers, and add both products to a 32-bit sum.
//
// They are written as inline assembly, so no other code is compiled for the capability that they
// need. Each has an exact emulation, which a build with KP_EMULATE runs in its place.
#pragma once

#include "core/simd.h"

namespace kp::KP_ISA {

// Two 16-bit numbers.
using Pair = std::int32_t;
using Pairs = Vec<Pair>;
using Bits = Vec<std::uint32_t>;

// Sums wrap, as the instructions' do.
struct EmulatedInt16Dot {
  static KP_INLINE Pairs add(Pairs sum, Pairs a, Pairs b) {
    const auto low = [](Pairs pairs) KP_LAMBDA { return Pairs(Bits(pairs) << 16) >> 16; };
    return Pairs(Bits(sum) + Bits(low(a) * low(b)) + Bits((a >> 16) * (b >> 16)));
  }
  static KP_INLINE Pairs add(Pairs sum, Pairs a, const Pair* b) { return add(sum, a, load(b)); }
};

// The sums are the bits of float32 values. The upper product is added first, each addition is
// fused, and subnormal inputs and results count as zero.
struct EmulatedBfloat16Dot {
  static Pairs add(Pairs sum, Pairs a, Pairs b) {
    const auto flushed = [](std::uint32_t bits) { return bit_cast<float>(bits & 0x7f800000 ? bits : bits & 0x80000000); };
    for (int lane = 0; lane < kLanes<Pair>; ++lane)
      for (const int shift : {0, 16}) {
        const auto half = [&](Pair pair) { return flushed(std::uint32_t(pair) << shift & 0xffff0000); };
        const float total = std::fma(half(a[lane]), half(b[lane]), flushed(sum[lane]));
        sum[lane] = bit_cast<Pair>(flushed(bit_cast<std::uint32_t>(total)));
      }
    return sum;
  }
};

#if defined(__x86_64__) && !defined(KP_EMULATE)

// pmaddwd and an addition, which every x86 processor has.
struct Int16Dot {
  static KP_INLINE Pairs add(Pairs sum, Pairs a, Pairs b) {
#ifdef __AVX2__
    Pairs products;
    asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#else
    asm("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(sum), "+&x"(a) : "x"(b));
#endif
    return sum;
  }
#ifdef __AVX2__
  static KP_INLINE Pairs add(Pairs sum, Pairs a, const Pair* b) {
    Pairs products;
    asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(products)
        : "m"(*reinterpret_cast<const Pair(*)[kLanes<Pair>]>(b)), "v"(a));
    return sum;
  }
#endif
};

#if defined(__AVX512F__)
struct VnniDot {
  static KP_INLINE Pairs add(Pairs sum, Pairs a, Pairs b) {
    asm("vpdpwssd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
struct Bfloat16Dot {
  static KP_INLINE Pairs add(Pairs sum, Pairs a, Pairs b) {
    asm("vdpbf16ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#elif defined(__AVX2__)
struct VnniDot {
  static KP_INLINE Pairs add(Pairs sum, Pairs a, Pairs b) {
    asm("%{vex%} vpdpwssd %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }
};
using Bfloat16Dot = void;
#else
using VnniDot = void;
using Bfloat16Dot = void;
#endif

#else
using Int16Dot = EmulatedInt16Dot;
using VnniDot = EmulatedInt16Dot;
using Bfloat16Dot = EmulatedBfloat16Dot;
#endif

}  // namespace kp::KP_ISA
