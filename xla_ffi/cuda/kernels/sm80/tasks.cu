// The portable forward kernel over a list of tasks: a block takes one task, with one tile of one KV head's rows.
#include "common/task_rows.cuh"
#include "ptx/overlap.cuh"
#include "sm80/attention.cuh"

namespace jaxflash::cuda::sm80 {

extern "C" __global__ __launch_bounds__(kThreads, 1) void forward(const __grid_constant__ Params p,
                                                                  const __grid_constant__ Tasks tasks, u32 row_blocks) {
  await_previous_kernel();
#pragma unroll 1
  for (u32 job = blockIdx.x; job / row_blocks / p.kv_heads < tasks.counts->tasks; job += gridDim.x) {
    Task task;
    // Found again after the walk, which saves registers.
    const auto find_block = [&] {
      const u32 unit = anew(job) / row_blocks;
      task = tasks.list[unit / p.kv_heads];
      const u32 first_row = u32(task.tokens.begin) * p.group + (job - unit * row_blocks) * kQueries;
      return QueryBlock{task.batch, int(unit % p.kv_heads), first_row, task.sequence, task.tokens.end};
    };
    const QueryBlock block = find_block();
    Attention attention;
    attention.run(p, block, task.split, task.splits);
    find_block().for_own_rows(p, [&](int strip, int half, QueryRow row) {
      store_task_row(p, tasks, task, row.token, row.head, attention.softmax[strip], attention.out[strip], half,
                     own_slice());
    });
    __syncthreads();
  }
}

}  // namespace jaxflash::cuda::sm80
