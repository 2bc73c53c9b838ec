// Hopper's warpgroup matrix products. jaxflash/backends/cuda/sm90/wgmma.py writes out the instruction for each width.
#pragma once

#include "ptx/numbers.cuh"
#include "wgmma_instructions.h"

namespace jaxflash::cuda {

// Describes an operand in shared memory under the 128-byte swizzle, as the low half of a descriptor.
DEVICE u32 describe(u32 address, u32 slab_bytes) { return address >> 4 & 0x3FFF | slab_bytes >> 4 << 16; }

DEVICE u64 descriptor(u32 described, u32 byte_offset) {
  constexpr u32 kEightRowsAndSwizzle = 1024 >> 4 | 1 << 30;
  u64 both;
  asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(described + (byte_offset >> 4)), "n"(kEightRowsAndSwizzle));
  return both;
}

// Four numbers as one register of an fp8 product's left operand, the first at the lowest address.
DEVICE u32 pack_e4m3(float first, float second, float third, float fourth) {
  u16 low, high;
  u32 four;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(second), "f"(first));
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(fourth), "f"(third));
  asm("mov.b32 %0, {%1, %2};" : "=r"(four) : "h"(low), "h"(high));
  return four;
}

// Keeps the compiler from moving its own uses of these registers across this point.
template <int N>
DEVICE void pin(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
DEVICE void pin(u32 (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// Comes before products whose `operands` this thread has touched.
template <typename... Registers>
DEVICE void begin_products(Registers&... operands) {
  (pin(operands), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest kPending groups, whose `results` may then be read.
template <int kPending, typename... Registers>
DEVICE void await_products(Registers&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(results), ...);
}

}  // namespace jaxflash::cuda
