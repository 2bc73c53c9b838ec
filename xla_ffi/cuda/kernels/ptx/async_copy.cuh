// Copies from global to shared memory that run beside the thread (cp.async), for every architecture since Ampere.
#pragma once

#include "ptx/shared.cuh"

namespace jaxflash::cuda {

// L1 is for copies that each take half a sector.
enum class Caching { kL1, kL2 };

// Copies 16 bytes, or writes zeros and reads nothing unless `present`.
template <Caching kCaching>
DEVICE void copy_async(u32 to, const void* from, bool present) {
#define JAXFLASH_COPY_ASYNC(modifiers)                                                                                \
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async" modifiers " [%0], [%1], 16, skip; }" ::"r"(to), \
               "l"(from), "r"(u32(present))                                                                           \
               : "memory")
  if constexpr (kCaching == Caching::kL1) JAXFLASH_COPY_ASYNC(".ca.shared.global.L2::128B");
  if constexpr (kCaching == Caching::kL2) JAXFLASH_COPY_ASYNC(".cg.shared.global.L2::128B");
#undef JAXFLASH_COPY_ASYNC
}

// The same for 8 bytes.
DEVICE void copy_half_async(u32 to, const void* from, bool present) {
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, skip; }" ::"r"(to),
               "l"(from), "r"(u32(present))
               : "memory");
}

// Copies 16 bytes or does nothing, with no branch that would keep the compiler from moving work across it.
DEVICE void copy_async_if(bool wanted, u32 to, const void* from) {
  asm volatile("{ .reg .pred go; setp.ne.u32 go, %2, 0; @go cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(to),
               "l"(from), "r"(u32(wanted))
               : "memory");
}

// Closes a group of this thread's copies.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest kPending groups. Other threads see the data after a barrier.
template <int kPending = 0>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jaxflash::cuda
