// The number types of an 8-bit cache, and how they are widened.
#pragma once

#include "ptx/numbers.cuh"

namespace jaxflash::cuda {

// The numbers in bytes kLow and kHigh of a word. The result is exact.
template <typename T, int kLow, int kHigh>
DEVICE float2 widen(u32 word) {
  static_assert(kHigh == kLow + 1 || kHigh == kLow + 2);
  if constexpr (kSame<T, i8>) {
    // A byte in the mantissa of 2^23 adds itself to it.
    const auto one = [&](u32 byte) {
      return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4B000000, 0x7440 + byte)) - (0x1p23f + 128);
    };
    return {one(kLow), one(kHigh)};
  }
  // Each byte becomes the upper half of a float16, which is all that e5m2 is.
  u32 halves = __byte_perm(word, 0, 0x0404 + (kHigh << 12) + (kLow << 4));
  if constexpr (kSame<T, e5m2>) return unpack<f16>(halves);
#if __CUDA_ARCH__ >= 890
  const u32 side_by_side = kHigh == kLow + 1 ? word >> 8 * kLow : __byte_perm(word, 0, 0x3120) >> 16 * kLow;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(side_by_side)));
  return unpack<f16>(halves);
#else
  // With one more bit of exponent, the same bits mean 2^-8 times as much. Only a NaN's are all set, and carry.
  const u32 magnitudes = halves >> 1 & 0x3F803F80, nans = (magnitudes + 0x00800080) & 0x40004000;
  const float2 small = unpack<f16>(halves & 0x80008000 | magnitudes | nans);
  return {small.x * 256, small.y * 256};
#endif
}

}  // namespace jaxflash::cuda
