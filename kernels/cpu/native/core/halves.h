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

// R<Stored>, for the spec's dtype, which is one of those that are summed in float32.
template <template <class> class R, class P, class... Others>
std::unique_ptr<Runner> runner_in_float32(const Spec<P>& spec, const Others&... others) {
  switch (spec.dtype) {
    case Dtype::float32: return std::make_unique<R<float>>(spec, others...);
    case Dtype::float16: return std::make_unique<R<Float16>>(spec, others...);
    case Dtype::bfloat16: return std::make_unique<R<BFloat16>>(spec, others...);
    default: throw std::invalid_argument("the algorithm does not take that dtype");
  }
}

template <template <class> class R, class P>
std::unique_ptr<Runner> runner_in_any_type(const Spec<P>& spec) {
  if (spec.dtype == Dtype::float64) return std::make_unique<R<double>>(spec);
  return runner_in_float32<R>(spec);
}

template <class To, class From>
KP_INLINE void convert(To* to, const From* from, Index count) {
  for (Index i = 0; i < count; ++i) to[i] = To(from[i]);
}

#ifdef __F16C__
inline void convert(float* to, const Float16* from, Index count) {
  Index i = 0;
  for (; i + 8 <= count; i += 8) _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  for (; i < count; ++i) to[i] = _cvtsh_ss(from[i].bits);
}

inline void convert(Float16* to, const float* from, Index count) {
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT;
  Index i = 0;
  for (; i + 8 <= count; i += 8) _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), kNearest));
  for (; i < count; ++i) to[i].bits = _cvtss_sh(from[i], kNearest);
}
#endif

// A copy of an array that may be null, in its arithmetic type.
template <class Stored>
Buffer<Arithmetic<Stored>> widened(const void* from, Index count) {
  if (!from) return nullptr;
  auto to = allocate<Arithmetic<Stored>>(count);
  convert(to.get(), static_cast<const Stored*>(from), count);
  return to;
}

}  // namespace kp::KP_ISA
