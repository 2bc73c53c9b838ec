// The counters of a persistent kernel: which job comes next, and how many of its blocks have found a multiprocessor.
//
// Where work must be cut up to suit the blocks, the host plans kCuts ways, each for kHeldPerCut more multiprocessors
// that another kernel holds. The blocks call the roll, and the first that needs a cut chooses it for all.
#pragma once

#include "common/clearing.cuh"
#include "common/fragment.cuh"
#include "ptx/barrier.cuh"
#include "sm90/params.h"

namespace jaxflash::cuda {

// The whole warp calls this.
DEVICE int draw(int& drawn) { return uniform(lane_index() == 0 ? atomicAdd(&drawn, 1) : 0); }

// One thread of each block calls this as it starts.
DEVICE void answer_roll(Counters& counters) { atomicAdd(&counters.present, 1); }

// Waits up to so many cycles for blocks that are missing. One thread calls this.
DEVICE int choose_cut(Counters& counters, int multiprocessors, u32 patience = 0) {
  const int expected = min(int(gridDim.x), multiprocessors);
  const u32 start = clock();
  int present;
  do {
    present = *const_cast<volatile int*>(&counters.present);
  } while (present < expected && u32(clock()) - start < patience);
  const int own = present < expected ? min(ceil_div(multiprocessors - present, kHeldPerCut), kCuts - 1) : 0;
  const int earlier = atomicCAS(&counters.cut_plus_one, 0, own + 1);
  return earlier ? earlier - 1 : own;
}

// For a later kernel.
DEVICE int chosen_cut(const Counters* counters) { return counters ? max(__ldcg(&counters->cut_plus_one) - 1, 0) : 0; }

}  // namespace jaxflash::cuda
