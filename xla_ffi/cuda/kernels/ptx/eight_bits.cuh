// The number types of an 8-bit cache, and how they are widened.
#pragma once

#include "ptx/mma.cuh"

namespace jaxflash::cuda {

// What the results of `widen` still have to be multiplied by.
template <typename Wide, typename T>
inline constexpr float kWideningFactor = kSame<T, i8> && kSame<Wide, bf16> ? 64 : 1;

// The numbers in bytes kLow and kHigh of a word, as a pair of 16-bit Wide. The result is exact.
template <typename Wide, typename T, int kLow, int kHigh>
DEVICE u32 widen(u32 word) {
  static_assert(kHigh == kLow + 1 || kHigh == kLow + 2);
  u32 pair;
  if constexpr (kSame<T, i8>) {
    // With 128 added, a byte is the lower half of a number: 2^-133 times itself in bfloat16, or 1024 more in float16.
    const u32 upper_half = kSame<Wide, bf16> ? 0 : 0x64;
    const u32 halves = __byte_perm(word ^ 0x80808080, upper_half, 0x4040 + (kHigh << 8) + kLow);
    if constexpr (kSame<Wide, bf16>) {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(halves), "r"(0x7F007F00), "r"(0xC000C000));  // 2^127, -2
    } else {
      asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(halves), "r"(0x64806480));  // 1152
    }
    return pair;
  }
  // Each byte becomes the upper half of a float16, which is all that e5m2 is.
  pair = __byte_perm(word, 0, 0x0404 + (kHigh << 12) + (kLow << 4));
  if constexpr (kSame<T, e4m3> && kSinceAda) {
    const u32 side_by_side = kHigh == kLow + 1 ? word : __byte_perm(word, 0, 0x3120);
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(side_by_side));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[kHigh == 3]));
  } else if constexpr (kSame<T, e4m3>) {
    // With one more bit of exponent, the same bits mean 2^-8 times as much. Only a NaN's are all set, and carry.
    const u32 magnitudes = pair >> 1 & 0x3F803F80, nans = (magnitudes + 0x00800080) & 0x40004000;
    const u32 small = pair & 0x80008000 | magnitudes | nans;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(0x5C005C00));
  }
  return kSame<Wide, f16> ? pair : pack<Wide>(unpack<f16>(pair).x, unpack<f16>(pair).y);
}

}  // namespace jaxflash::cuda
