// Hopper's barriers and register hand-over.
#pragma once

#include "ptx/shared.cuh"

namespace jaxflash::cuda {

// An mbarrier in shared memory.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives, and keeps the phase open until copies have delivered this many bytes.
  DEVICE void expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

DEVICE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Makes this thread's ordinary writes to shared memory visible to wgmma and the copy engine.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True in one lane, always the same one, of a converged warp.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.u32 %0, 1, 0, one; }" : "=r"(chosen));
  return chosen;
}

// One arrival for the whole warp, after which wgmma and the copy engine see what it wrote to shared memory.
DEVICE void publish_writes(Barrier& done) {
  fence_async_proxy();
  __syncwarp();
  if (elected()) done.arrive();
}

// Tells the compiler that all lanes hold this value, so that it can live in a uniform register.
DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

template <int kRegisters>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace jaxflash::cuda
