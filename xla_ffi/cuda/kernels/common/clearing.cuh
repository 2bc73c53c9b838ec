// Clears counters and sums for the next kernel. Unlike a memset, this lets that one start beside it, which saves a few
// microseconds.
#pragma once

#include "common/params.h"
#include "ptx/overlap.cuh"

namespace jaxflash::cuda {

extern "C" __global__ __launch_bounds__(kClearingThreads) void clear(Words counters, Words sums) {
  let_next_kernel_start();
  await_previous_kernel();
  const i64 first = blockIdx.x * kClearingThreads + threadIdx.x, stride = gridDim.x * kClearingThreads;
#pragma unroll 1
  for (i64 i = first; i < counters.count; i += stride) static_cast<u32*>(counters.start)[i] = 0;
#pragma unroll 1
  for (i64 i = first; i < sums.count; i += stride) static_cast<u32*>(sums.start)[i] = 0;
}

}  // namespace jaxflash::cuda
