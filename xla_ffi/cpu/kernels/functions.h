// Elementwise functions of vectors. The polynomials are minimax fits, with a relative error under 1e-7.
#pragma once

#include "cpu/kernels/vector.h"

namespace jaxflash::cpu {
namespace {

// The constant term comes first.
template <typename... Rest>
JAXFLASH_INLINE Floats Polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return Splat(first);
  } else {
    return Polynomial(x, rest...) * x + first;
  }
}

JAXFLASH_INLINE Floats Exp2OfFraction(Floats x) {
  return Polynomial(x, 1.0f, 0.693151312f, 0.24016445f, 0.055799915f, 0.00901702776f, 0.00186713127f);
}

// For x below 88. Exact at zero and at minus infinity, and keeps NaN.
JAXFLASH_INLINE Floats Exp(Floats x) {
  x *= 1.44269504f;
#ifdef JAXFLASH_AVX512
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xFFFF, Exp2OfFraction(fraction), x);
#else
  // Adding this rounds to a whole number, and leaves it in the low bits as a float's biased exponent.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = Max(Splat(-126.75f), x);                      // whose floor has the exponent of zero
  const Floats floor = (x - 0.499999f) + kRounder;  // a whole half would round zero down to -1
  return Exp2OfFraction(x - (floor - kRounder)) * Floats(Words(floor) << 23);
#endif
}

JAXFLASH_INLINE Floats Tanh(Floats x) {
  const Floats square = x * x, decay = Exp(-2 * Abs(x));
  const Floats near_zero =
      x + x * square * Polynomial(square, -0.333331439f, 0.13325878f, -0.0530454147f, 0.0172413012f);
  const Floats magnitude = (1 - decay) / (1 + decay);
  return square < 0.25f ? near_zero : Floats(Words(magnitude) | (Words(x) & 0x80000000));
}

// The logarithm of 2^e * m, with m near 1, is e * log(2) + 2 * atanh((m - 1) / (m + 1)). Subnormals count as zero.
JAXFLASH_INLINE Floats Log(Floats x) {
  const Ints exponent = Ints(Words(x) - Words(Splat(0.70710678f))) >> 23;
  const Floats mantissa = Floats(Words(x) - (Words(exponent) << 23)), ratio = (mantissa - 1) / (mantissa + 1);
  const Floats series = ratio * Polynomial(ratio * ratio, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  const Floats finite = __builtin_convertvector(exponent, Floats) * 0.693147181f + series;
  const Floats not_positive = x < 0 ? Splat(std::numeric_limits<float>::quiet_NaN()) : Splat(-kInfinity);
  return x < std::numeric_limits<float>::min() ? not_positive : x < kInfinity ? finite : x;
}

// The last factor makes up for the rounding of the sum.
JAXFLASH_INLINE Floats Log1p(Floats x) {
  const Floats sum = x + 1;
  return sum == 1 ? x : x == kInfinity ? x : Log(sum) * (x / (sum - 1));
}

// Ties go to even. From 2^23 on, every float is whole.
JAXFLASH_INLINE Floats Round(Floats x) {
  const Floats whole = (Abs(x) + 0x1p23f) - 0x1p23f;
  return Abs(x) < 0x1p23f ? Floats(Words(whole) | (Words(x) & 0x80000000)) : x;
}

JAXFLASH_INLINE Floats Floor(Floats x) {
  const Floats whole = Round(x);
  return whole > x ? whole - 1 : whole;
}

// For a positive divisor. Processors divide vectors of doubles, which hold any int, but not vectors of ints.
JAXFLASH_INLINE Ints FloorDivide(Ints a, Ints b) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  const Ints quotient =
      __builtin_convertvector(__builtin_convertvector(a, Doubles) / __builtin_convertvector(b, Doubles), Ints);
  return quotient * b > a ? quotient - 1 : quotient;
}

template <typename Function, typename... Vectors>
JAXFLASH_INLINE Floats EachLane(Function function, Vectors... operands) {
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = function(operands[lane]...);
  return Load(lanes);
}

JAXFLASH_INLINE Floats Sqrt(Floats x) {
#if defined(JAXFLASH_AVX512)
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif defined(JAXFLASH_AVX2)
  return _mm256_sqrt_ps(x);
#else
  return EachLane(sqrtf, x);
#endif
}

JAXFLASH_INLINE Floats Gather(const float* table, Ints index) {
#if defined(JAXFLASH_AVX512)
  return _mm512_mask_i32gather_ps(Floats{}, 0xFFFF, __m512i(index), table, sizeof(float));
#elif defined(JAXFLASH_AVX2)
  return _mm256_i32gather_ps(table, __m256i(index), sizeof(float));
#else
  return Floats{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#endif
}

// The hash of jaxflash/core/dropout.py.
template <typename T>
JAXFLASH_INLINE T Mix(T x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

}  // namespace
}  // namespace jaxflash::cpu
