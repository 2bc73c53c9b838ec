// How a kernel of any family stores what it has found for a task: see common/tasks.cu.
#pragma once

#include "common/splits.cuh"
#include "common/tasks.h"

namespace jaxflash::cuda {

// Stores one of a thread's two rows of a task, unless its token is beyond the arrays. The whole warp calls this.
template <int kValues>
DEVICE void store_task_row(const Params& p, const Tasks& tasks, const Task& task, int token, int head,
                           const Softmax& softmax, const float (&out)[kValues], int row, int slice) {
  const bool exists = token < p.queries;
  if (task.splits > 1) {
    const i64 index = (i64(task.slot + task.split) * tasks.tile_tokens + (token - task.tokens.begin)) * p.heads + head;
    return store_partial(tasks.partials, exists ? index : -1, softmax, out, row, slice);
  }
  const RowResult result = softmax.finish(p, row, sink_of(p, task.batch, head));
  const i64 index = row_index(p, task.batch, token, head);
  Element* const to = exists ? static_cast<Element*>(p.out) + index * kValueSize : nullptr;
  Slice<kValueSize>::store(to, out, row, result.factor, slice);
  if (exists && lane_index() % 4 == 0 && slice == 0) store_residuals(p, index, result);
}

}  // namespace jaxflash::cuda
