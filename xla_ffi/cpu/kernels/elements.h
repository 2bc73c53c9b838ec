// Reads and writes the caller's arrays. Whatever their dtype, all arithmetic is in float32.
#pragma once

#include "cpu/kernels/vector.h"

namespace jaxflash::cpu {
namespace {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Float8E4M3 : uint8_t {};
enum class Float8E5M2 : uint8_t {};

// Calls `body` with `array` as a pointer to its real type.
template <typename Void, typename Body>
JAXFLASH_INLINE void WithType(Void* array, DType dtype, Body body) {
  constexpr bool kConst = std::is_const_v<Void>;
  if (dtype == DType::kFloat32) {
    body(static_cast<std::conditional_t<kConst, const float, float>*>(array));
  } else if (dtype == DType::kBFloat16) {
    body(static_cast<std::conditional_t<kConst, const BFloat16, BFloat16>*>(array));
  } else {
    body(static_cast<std::conditional_t<kConst, const Float16, Float16>*>(array));
  }
}

// The same for keys and values, which may have 8 bits.
template <typename Body>
JAXFLASH_INLINE void WithStoredType(const void* array, DType dtype, Body body) {
  if (dtype == DType::kFloat8E4M3) {
    body(static_cast<const Float8E4M3*>(array));
  } else if (dtype == DType::kFloat8E5M2) {
    body(static_cast<const Float8E5M2*>(array));
  } else if (dtype == DType::kInt8) {
    body(static_cast<const int8_t*>(array));
  } else {
    WithType(array, dtype, body);
  }
}

// GCC would split a generic conversion into halves.
JAXFLASH_INLINE Words Widen(Shorts x) {
#if defined(JAXFLASH_AVX512)
  return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(x)));
#elif defined(JAXFLASH_AVX2)
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

JAXFLASH_INLINE Words Widen(Bytes x) {
#if defined(JAXFLASH_AVX512)
  return Words(_mm512_maskz_cvtepu8_epi32(0xFFFF, __m128i(x)));
#elif defined(JAXFLASH_AVX2)
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(x))));
#else
  return __builtin_convertvector(x, Words);
#endif
}

// Widens floats of kBits bits, of which kFraction are the fraction. Magnitudes from kNotFinite on are not finite.
// No step makes a subnormal float32, which XLA's threads would flush to zero.
template <int kBits, int kFraction, uint32_t kNotFinite>
JAXFLASH_INLINE Floats FromSmallFloat(Words bits) {
  constexpr uint32_t kSign = 1 << (kBits - 1), kBias = (1 << (kBits - kFraction - 2)) - 1;
  constexpr float kLeast = 1.0f / (1 << (kBias - 1 + kFraction));
  const Words magnitude = bits & (kSign - 1);
  const Words subnormal = Words(__builtin_convertvector(Ints(magnitude), Floats) * kLeast);
  const Words normal = (magnitude << (23 - kFraction)) + ((127 - kBias) << 23);
  const Words finite = Ints(magnitude) < (1 << kFraction) ? subnormal : normal;
  return Floats((Ints(magnitude) < int32_t(kNotFinite) ? finite : normal | 0x7F800000) | (bits & kSign)
                                                                                             << (32 - kBits));
}

// Each Read and Write touches one vector, but no more than `count` elements.
JAXFLASH_INLINE Floats Read(const float* source, int64_t count) { return LoadUpTo<Floats>(source, count); }

JAXFLASH_INLINE Floats Read(const BFloat16* source, int64_t count) {
  return Floats(Widen(LoadUpTo<Shorts>(source, count)) << 16);
}

JAXFLASH_INLINE Floats Read(const Float16* source, int64_t count) {
  const Shorts halves = LoadUpTo<Shorts>(source, count);
#if defined(JAXFLASH_AVX512)
  return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(halves));
#elif defined(JAXFLASH_AVX2)
  return _mm256_cvtph_ps(__m128i(halves));
#else
  return FromSmallFloat<16, 10, 0x7C00>(Widen(halves));
#endif
}

JAXFLASH_INLINE Floats Read(const Float8E4M3* source, int64_t count) {
  return FromSmallFloat<8, 3, 0x7F>(Widen(LoadUpTo<Bytes>(source, count)));
}

JAXFLASH_INLINE Floats Read(const Float8E5M2* source, int64_t count) {
  return FromSmallFloat<8, 2, 0x7C>(Widen(LoadUpTo<Bytes>(source, count)));
}

JAXFLASH_INLINE Floats Read(const int8_t* source, int64_t count) {
  return __builtin_convertvector(Ints(Widen(LoadUpTo<Bytes>(source, count)) << 24) >> 24, Floats);
}

JAXFLASH_INLINE void Write(float* target, Floats x, int64_t count) { StoreUpTo(target, x, count); }

JAXFLASH_INLINE void Write(BFloat16* target, Floats x, int64_t count) {
  const Words bits = Words(x), nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  StoreUpTo(target, __builtin_convertvector(x == x ? nearest_even : Words{} + 0x7FC0, Shorts), count);
}

JAXFLASH_INLINE void Write(Float16* target, Floats x, int64_t count) {
#if defined(JAXFLASH_AVX512)
  StoreUpTo(target, _mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT), count);
#elif defined(JAXFLASH_AVX2)
  StoreUpTo(target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT), count);
#else
  const Floats magnitude = Abs(x);
  const Words bits = Words(magnitude);
  const Words subnormal = Words(magnitude + 0.5f) - Words(Splat(0.5f));  // floats near 0.5 are 2^-24 apart
  const Words normal = (bits - ((127 - 15) << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  const Words finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Words not_finite = x == x ? Words{} + 0x7C00 : Words{} + 0x7E00;
  const Words halves = (magnitude < 0x1p16f ? finite : not_finite) | (Words(x) >> 16 & 0x8000);
  StoreUpTo(target, __builtin_convertvector(halves, Shorts), count);
#endif
}

// Sets `target` to `factor` times row `index` of an array, padded with zeros to whole vectors.
JAXFLASH_INLINE void ReadRow(const void* array, DType dtype, int64_t index, int64_t size, float factor, float* target) {
  WithType(array, dtype, [=](auto* rows) {
    for (int64_t i = 0; i < size; i += kLanes) Store(target + i, factor * Read(rows + index * size + i, size - i));
  });
}

// Sets row `index` of an array to `factor` times `source`.
JAXFLASH_INLINE void WriteRow(void* array, DType dtype, int64_t index, int64_t size, float factor,
                              const float* source) {
  WithType(array, dtype, [=](auto* rows) {
    for (int64_t i = 0; i < size; i += kLanes) Write(rows + index * size + i, factor * Load(source + i), size - i);
  });
}

// The product of `other` with row `index` of an array, where zero times anything is zero.
JAXFLASH_INLINE float DotRow(const void* array, DType dtype, int64_t index, int64_t size, const float* other) {
  Floats sum = {};
  WithType(array, dtype, [&](auto* rows) {
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats a = Read(rows + index * size + i, size - i), b = Load(other + i);
      sum += ((a == 0) | (b == 0)) ? Floats{} : a * b;
    }
  });
  return SumOfLanes(sum);
}

}  // namespace
}  // namespace jaxflash::cpu
