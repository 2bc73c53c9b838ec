// Vectors of the width that the including file asks for, on the compiler's vector extensions.
//
// Everything in this folder has internal linkage, because each instruction set compiles its own copy.
#pragma once

#include "cpu/kernels.h"

#define JAXFLASH_INLINE inline __attribute__((always_inline))

namespace jaxflash::cpu {
namespace {

// A product keeps kProductRows x kProductVectors sums in registers, beside one row of its right operand.
#if defined(JAXFLASH_AVX512)
constexpr int kLanes = 16, kProductRows = 6, kProductVectors = 4, kProductUnrolling = 1;
#elif defined(JAXFLASH_AVX2)
constexpr int kLanes = 8, kProductRows = 6, kProductVectors = 2, kProductUnrolling = 4;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kProductRows = 4, kProductVectors = 4, kProductUnrolling = 1;
#else
constexpr int kLanes = 4, kProductRows = 4, kProductVectors = 2, kProductUnrolling = 1;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// Subtracting zero, unlike adding it, changes no float and so compiles to nothing.
JAXFLASH_INLINE Floats Splat(float x) { return x - Floats{}; }

template <typename Vector = Floats>
JAXFLASH_INLINE Vector Load(const void* source) {
  Vector x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

// Reads no more than `count` elements, and leaves the other lanes zero.
template <typename Vector, typename T>
JAXFLASH_INLINE Vector LoadUpTo(const T* source, int64_t count) {
  if (count >= kLanes) [[likely]]
    return Load<Vector>(source);
  T lanes[kLanes] = {};
  if (count > 0) std::memcpy(lanes, source, count * sizeof(T));
  return Load<Vector>(lanes);
}

JAXFLASH_INLINE void Store(float* target, Floats x) {
  // Unlike memcpy, this tells the compiler that only floats change.
  typedef float Unaligned __attribute__((vector_size(sizeof x), aligned(4)));
  *reinterpret_cast<Unaligned*>(target) = x;
}

template <typename T, typename Vector>
JAXFLASH_INLINE void StoreUpTo(T* target, Vector x, int64_t count) {
  if (count >= kLanes) [[likely]] {
    std::memcpy(target, &x, sizeof x);
  } else {
    T lanes[kLanes];
    std::memcpy(lanes, &x, sizeof x);
    std::memcpy(target, lanes, count * sizeof(T));
  }
}

JAXFLASH_INLINE Ints LaneNumbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load<Ints>(kNumbers);
}

JAXFLASH_INLINE Floats Max(Floats a, Floats b) {
#if defined(JAXFLASH_AVX512)
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(JAXFLASH_AVX2)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

JAXFLASH_INLINE Floats Abs(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }

JAXFLASH_INLINE bool AnyAbove(Floats x, float limit) {
#if defined(JAXFLASH_AVX512)
  return _mm512_cmp_ps_mask(x, Splat(limit), _CMP_GT_OQ);
#elif defined(JAXFLASH_AVX2)
  return _mm256_movemask_ps(Floats(x > limit));
#else
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(x > limit);
  return halves[0] | halves[1];
#endif
}

// Cuts both vectors into runs of kRun lanes, and alternates between the even runs of each, or between the odd ones.
template <int kRun, bool kOdd, int... kLane>
JAXFLASH_INLINE Floats Interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kLane & kRun ? kLanes + kLane - kRun : kLane) + kOdd * kRun...);
#else
  return __builtin_shuffle(a, b, Ints{(kLane & kRun ? kLanes + kLane - kRun : kLane) + kOdd * kRun...});
#endif
}

constexpr std::make_integer_sequence<int, kLanes> kEachLane;

template <int kRun = kLanes / 2>
JAXFLASH_INLINE float SumOfLanes(Floats x) {
  x += Interleave<kRun, true>(x, x, kEachLane);
  if constexpr (kRun > 1) return SumOfLanes<kRun / 2>(x);
  return x[0];
}

template <int kRun = kLanes / 2>
JAXFLASH_INLINE float MaxOfLanes(Floats x) {
  x = Max(x, Interleave<kRun, true>(x, x, kEachLane));
  if constexpr (kRun > 1) return MaxOfLanes<kRun / 2>(x);
  return x[0];
}

// Lane i of the result is the sum of the lanes of vector i.
template <int kRun = kLanes / 2>
JAXFLASH_INLINE Floats SumOfEach(Floats (&vectors)[kLanes]) {
#pragma GCC unroll 8
  for (int i = 0; i < kRun; ++i) {
    const Floats a = vectors[i], b = vectors[i + kRun];
    vectors[i] = Interleave<kRun, false>(a, b, kEachLane) + Interleave<kRun, true>(a, b, kEachLane);
  }
  if constexpr (kRun > 1) return SumOfEach<kRun / 2>(vectors);
  return vectors[0];
}

template <int kRun = kLanes / 2>
JAXFLASH_INLINE void Transpose(Floats (&square)[kLanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & kRun) continue;
    const Floats a = square[row], b = square[row + kRun];
    square[row] = Interleave<kRun, false>(a, b, kEachLane);
    square[row + kRun] = Interleave<kRun, true>(a, b, kEachLane);
  }
  if constexpr (kRun > 1) Transpose<kRun / 2>(square);
}

}  // namespace
}  // namespace jaxflash::cpu
