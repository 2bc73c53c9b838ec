// How the producer warp and the consumer warpgroups of a block work together.
#pragma once

#include "common/masks.cuh"
#include "config.h"
#include "ptx/barrier.cuh"
#include "ptx/overlap.cuh"
#include "sm90/params.h"

namespace jaxflash::cuda {

// A consumer is one warpgroup, or two that share its rows where heads are wide: see common/slices.cuh.
inline constexpr int kConsumerGroups = kConsumers * kSlices;
inline constexpr int kWarpgroups = 1 + kConsumerGroups + (kHelperRegisters > 0);
inline constexpr int kThreads = 128 * kWarpgroups;
inline constexpr int kConsumerWarps = 4 * kConsumerGroups;

DEVICE int warp_in_warpgroup() { return threadIdx.x / 32 % 4; }
DEVICE int own_slice() { return kSlices == 1 ? 0 : threadIdx.x / 256; }

// Of the warpgroup's 64. The thread's index is read afresh, since a loop has no register to keep this in.
DEVICE int own_first_row() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread / 32 % 4 * 16 + thread % 32 / 4;
}

// The block's shared memory, which follows the kilobyte that the driver reserves. Given a symbol for it, ptxas works
// the address out again in every round of a loop, from a special register that is slow to read.
template <typename T>
DEVICE T& block_memory() {
  constexpr u32 kAddress = 1024;
  extern __shared__ __align__(1024) u8 declared[];
  if (shared_address(declared) != kAddress) __trap();
  return *static_cast<T*>(__cvta_shared_to_generic(kAddress));
}

struct NoRole {
  DEVICE void operator()() const {}
};

// Runs `produce(warp)` on the first warpgroup, `consume(index)` on the next ones with most of the registers, and `help`
// on one more if it has any registers.
template <typename Produce, typename Consume, typename Help = NoRole>
DEVICE void split_roles(Produce produce, Consume consume, Help help = {}) {
  constexpr int kPool = 65536 / kThreads / 8 * 8 * kWarpgroups;
  constexpr int kConsumerRegisters = (kPool - kProducerRegisters - kHelperRegisters) / kConsumerGroups / 8 * 8;
  fence_async_proxy();  // for the barriers just initialised
  __syncthreads();
  await_previous_kernel();
  const int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    give_up_registers<kProducerRegisters>();
    produce(uniform(warp_in_warpgroup()));
  } else if (kHelperRegisters && warpgroup > kConsumerGroups) {
    if constexpr (kHelperRegisters) give_up_registers<kHelperRegisters>();
    help();
  } else {
    take_registers<kConsumerRegisters>();
    consume(warpgroup - 1);
  }
}

// A token that goes round the consumers, so that they issue their products one after another.
template <bool kUsed>
struct Turns {
  static constexpr int kBarriers = 1;  // named barriers from this one on
  int consumer;

  DEVICE void start() const {
    if (consumer == kConsumers - 1) hand_on();
  }
  DEVICE void take() const {
    if constexpr (kUsed) named_sync(kBarriers + consumer, 256);
  }
  // A branch for each barrier, where no register is free to hold its number.
  DEVICE void take_by_branches() const {
#pragma unroll
    for (int own = 0; kUsed && own < kConsumers; ++own)
      if (own == consumer) named_sync(kBarriers + own, 256);
  }
  DEVICE void hand_on() const {
    if constexpr (kUsed) named_arrive(kBarriers + (consumer == kConsumers - 1 ? 0 : consumer + 1), 256);
  }
  DEVICE void pass() const { take(), hand_on(); }
};

// The barriers of a ring of buffers. Both sides count the uses from zero, and use n is in stage n % kStages.
template <int kStages>
struct Ring {
  Barrier full[kStages], empty[kStages];

  DEVICE static u32 stage(u32 use) { return use % kStages; }

  DEVICE void init(int fillers, int emptiers) {
    for (int i = 0; i < kStages; ++i) {
      full[i].init(fillers);
      empty[i].init(emptiers);
    }
  }

  DEVICE void await_empty(u32 use) { empty[stage(use)].wait(use / kStages % 2 ^ 1); }
  DEVICE void await_full(u32 use) { full[stage(use)].wait(use / kStages % 2); }
  DEVICE Barrier& filled(u32 use) { return full[stage(use)]; }

  // One arrival for the whole warp.
  DEVICE void release(u32 use) {
    if (elected()) empty[stage(use)].arrive();
  }
};

// How many of `steps` steps the masks do not hide entirely; `content(step)` is as from tile_content.
template <typename Content>
DEVICE int count_unmasked(int steps, Content content) {
  if constexpr (!kHasMask) return steps;
  int count = 0;
#pragma unroll 1
  for (int step = lane_index(); step < steps; step += 32) count += content(step) & kSomeTrue;
  return __reduce_add_sync(kAllLanes, count);
}

// Calls body(step, mixed) for those steps, where `mixed` says whether the mask may hide part of it.
template <typename Content, typename Body>
DEVICE void for_unmasked(int steps, Content content, Body body) {
  if constexpr (kHasMask) {
#pragma unroll 1
    for (int first = 0; first < steps; first += 32) {
      const u32 own = first + lane_index() < steps ? content(first + lane_index()) : 0;
      const u32 mixed = __ballot_sync(kAllLanes, own & kSomeFalse);
#pragma unroll 1
      for (u32 left = __ballot_sync(kAllLanes, own & kSomeTrue); left; left &= left - 1)
        body(first + __ffs(left) - 1, bool(mixed & left & -left));
    }
  } else {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) body(step, false);
  }
}

}  // namespace jaxflash::cuda
