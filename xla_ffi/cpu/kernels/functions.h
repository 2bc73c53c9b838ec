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

// The hash of jaxflash/core/dropout.py.
template <typename T>
JAXFLASH_INLINE T Mix(T x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

}  // namespace
}  // namespace jaxflash::cpu
