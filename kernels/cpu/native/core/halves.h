// float16 and bfloat16 as storage. Arithmetic on them is float32.
#pragma once

#include "core/simd.h"

namespace kp::KP_ISA {

// The conversions are free of branches, so that loops over them vectorise. They round to
// nearest-even, and keep infinities, NaNs and subnormals.
struct Float16 {
  uint16_t bits;

  Float16() = default;
  KP_INLINE explicit Float16(float value) {
    const uint32_t word = bit_cast<uint32_t>(value), size = word & 0x7fffffff;
    // Adding a half leaves a subnormal's bits, rounded, at the bottom of the mantissa.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t tiny = -uint32_t(size < 113u << 23);
    const uint32_t finite = std::min((subnormal & tiny) | (normal & ~tiny), 0x7c00u);
    bits = uint16_t((word >> 16 & 0x8000) | finite | (size > 0x7f800000 ? 0x200 : 0));
  }
  KP_INLINE operator float() const {
    const uint32_t size = bits & 0x7fffu;
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(float(int(size)) * 0x1p-24f);
    const uint32_t tiny = -uint32_t(size < 0x400);
    return bit_cast<float>((bits & 0x8000u) << 16 | (subnormal & tiny) | (normal & ~tiny));
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  KP_INLINE explicit BFloat16(float value) {
    const uint32_t word = bit_cast<uint32_t>(value);
    const bool nan = (word & 0x7fffffff) > 0x7f800000;
    bits = uint16_t(nan ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16);
  }
  KP_INLINE operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

template <class Stored>
using Arithmetic = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

// Calls body(Stored{}) with the type that `dtype` names.
template <class Body>
auto with_stored_type(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::float64: return body(double{});
    case Dtype::float16: return body(Float16{});
    case Dtype::bfloat16: return body(BFloat16{});
    default: return body(float{});
  }
}

template <class To, class From>
KP_INLINE void convert(To* to, const From* from, Index count) {
  for (Index i = 0; i < count; ++i) to[i] = To(from[i]);
}

// A copy of an array that may be null, in its arithmetic type.
template <class Stored>
Buffer<Arithmetic<Stored>> widened(const void* from, Index count) {
  if (!from) return nullptr;
  auto to = allocate<Arithmetic<Stored>>(count);
  convert(to.get(), static_cast<const Stored*>(from), count);
  return to;
}

}  // namespace kp::KP_ISA
