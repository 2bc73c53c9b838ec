// The number types of an 8-bit cache, and how they are widened.
#pragma once

#include "ptx/mma.cuh"

namespace jaxflash::cuda {

// The numbers in bytes kLow and kHigh of a word, as a pair of 16-bit Wide. The result is exact.
template <typename Wide, typename T, int kLow, int kHigh>
DEVICE u32 widen(u32 word) {
  static_assert(kHigh == kLow + 1 || kHigh == kLow + 2);
  u32 pair;
  if constexpr (kSame<T, i8>) {
    // Seven bits in the mantissa of 128 or 1024 add themselves to it, and the sign bit adds the 128 that it takes away.
    constexpr u32 kBase = kSame<Wide, bf16> ? 0x43004300 : 0x64006400;
    const u32 bytes = kHigh == kLow + 2 ? word >> 8 * kLow : __byte_perm(word, 0, (kHigh << 8) + kLow);
    const u32 added = bytes & 0x007F007F | kBase, taken = bytes & 0x00800080 | kBase;
    if constexpr (kSame<Wide, bf16>) {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(taken), "r"(0xBF80BF80), "r"(added));
    } else {
      asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(added), "r"(taken));
    }
    return pair;
  }
  // Each byte becomes the upper half of a float16, which is all that e5m2 is.
  pair = __byte_perm(word, 0, 0x0404 + (kHigh << 12) + (kLow << 4));
  if constexpr (kSame<T, e4m3> && kSinceAda) {
    const u32 side_by_side = kHigh == kLow + 1 ? word >> 8 * kLow : __byte_perm(word, 0, 0x3120) >> 16 * kLow;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(side_by_side)));
  } else if constexpr (kSame<T, e4m3>) {
    // With one more bit of exponent, the same bits mean 2^-8 times as much. Only a NaN's are all set, and carry.
    const u32 magnitudes = pair >> 1 & 0x3F803F80, nans = (magnitudes + 0x00800080) & 0x40004000;
    const u32 small = pair & 0x80008000 | magnitudes | nans;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(0x5C005C00));
  }
  return kSame<Wide, f16> ? pair : pack<Wide>(unpack<f16>(pair).x, unpack<f16>(pair).y);
}

}  // namespace jaxflash::cuda
