// Finds the elements that share a part of a broadcast bias, whose gradient is their sum.
#pragma once

#include "common/params.h"
#include "ptx/numbers.cuh"

namespace jaxflash::cuda {

struct alignas(8) Sharer {
  int batch, head;
};

// Takes two counters apart into coordinates, from the innermost axis on.
struct SharerCounters {
  u32 own;        // along the axes that the bias has
  u32 broadcast;  // along the others

  DEVICE int take(u32 size, int stride) {
    const u32 counter = stride ? own : broadcast, rest = counter / size;
    own = stride ? rest : own;
    broadcast = stride ? broadcast : rest;
    return counter - rest * size;
  }

  // The heads and the batch axes.
  DEVICE Sharer take_sharer(const Params& p) {
    const Strides& strides = p.bias_strides;
    Sharer sharer{0, take(p.heads, strides.head)};
#pragma unroll 1
    for (int axis = 0, inner = 1; axis < strides.batch_axes; inner *= strides.batch_size[axis++])
      sharer.batch += inner * take(strides.batch_size[axis], strides.batch[axis]);
    return sharer;
  }
};

// The how-manieth of those that share the how-manieth plane.
DEVICE Sharer sharer_of(const Params& p, u32 plane, u32 index) { return SharerCounters{plane, index}.take_sharer(p); }

}  // namespace jaxflash::cuda
