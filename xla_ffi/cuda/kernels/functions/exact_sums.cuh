// Sums of floats that no order of atomic additions can change, because nothing is rounded until the end.
//
// A sum is a fixed-point number that spans all of float32. Each of its kLimbs holds 32 bits of it, and 32 of carries.
#pragma once

#include "common/params.h"
#include "ptx/numbers.cuh"

namespace jaxflash::cuda {

// `x` is finite.
DEVICE void add_exactly(i64* limbs, float x) {
  const u32 bits = __float_as_uint(x), exponent = bits >> 23 & 0xFF, shift = max(exponent, 1u) - 1;
  const u64 size = u64(bits & 0x7FFFFF | u32(exponent > 0) << 23) << shift % 32;
  const u64 low = size & 0xFFFFFFFF, high = size >> 32;
  u64* const limb = reinterpret_cast<u64*>(limbs) + shift / 32;
  atomicAdd(limb, x < 0 ? -low : low);
  atomicAdd(limb + 1, x < 0 ? -high : high);
}

DEVICE float rounded_sum(const i64* limbs) {
  double sum = 0;
  for (int limb = kLimbs - 1; limb >= 0; --limb) sum = fma(sum, 0x1p32, double(limbs[limb]));
  return sum * 0x1p-149;
}

}  // namespace jaxflash::cuda
