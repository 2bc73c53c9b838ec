// Divides a forward pass on the device, by what its lengths turn out to be.
//
// `list_tasks` cuts each sequence's queries into tiles, splits the keys of those tiles that would take too long, and
// lists the resulting tasks, longest first. A family's kernel then works on each task with each of its heads, and
// `merge_tasks` joins the splits. The order of the list varies from run to run, but no result depends on it.
#include "common/splits.cuh"
#include "common/tasks.h"
#include "ptx/overlap.cuh"

namespace jaxflash::cuda {

// A tile of one sequence's queries, before its keys are split.
struct UnsplitTask {
  static constexpr u32 kFixedCost = 2;  // of starting and finishing, in tiles of keys

  int batch, sequence = 0;
  Span tokens{};
  u32 key_tiles = 0;

  // Not every index has one. In a ragged batch, the tokens before the first sequence and those after the last count as
  // two more sequences, and sequence s has the indices from `start / tile_tokens + s` on, which leaves room for all.
  DEVICE UnsplitTask(const Params& p, const Tasks& tasks, u32 index) : batch(index / tasks.tiles) {
    if (batch >= p.batch) return;
    int tile = tasks.tiles - 1 - index % tasks.tiles;
    Span all{0, p.queries};
    if (p.query_starts) {
      const int* starts = p.query_starts + i64(batch) * (p.sequences + 1);
      const auto start = [&](int s) { return s == 0 ? 0 : s > p.sequences + 1 ? p.queries : starts[s - 1]; };
      const int own = last_where(p.sequences + 2, [&](int s) { return start(s) / tasks.tile_tokens + s <= tile; });
      all = {start(own), start(own + 1)};
      tile -= all.begin / tasks.tile_tokens + own;
      sequence = clamp(own - 1, 0, p.sequences - 1);
    }
    const int first = all.begin + tile * tasks.tile_tokens, count = all.end - all.begin;
    if (tasks.counts_taken.begin <= count && count < tasks.counts_taken.end && first < all.end)
      take(p, tasks, {first, min(first + tasks.tile_tokens, all.end)});
  }

  // Calls visit(task), if there is one. Batch invariance needs each packed sequence to have tasks of its own.
  template <typename Visit>
  DEVICE void for_each(const Params& p, const Tasks& tasks, Visit visit) const {
    if (tokens.end == 0) return;
    if (!kBatchInvariant || !p.query_segments) return visit(*this);
    const int* ids = segment_ids<Side::kQuery>(p, batch);
    UnsplitTask part = *this;
    for (int begin = tokens.begin, end = begin + 1; begin < tokens.end; ++end) {
      if (end < tokens.end && ids[end] == ids[begin]) continue;
      part.take(p, tasks, {begin, end});
      visit(part);
      begin = end;
    }
  }

  DEVICE u32 cost(u32 splits = 1) const { return key_tiles / splits + kFixedCost; }

  // Its share of a budget of tasks. Those that get more than one do not exceed the budget together.
  DEVICE int splits(const Tasks& tasks, int budget, u64 total_cost) const {
    const u64 claim = u64(budget) * cost();
    return claim < 2 * total_cost ? 1 : max(1, int(min(claim / total_cost, u64(key_tiles / tasks.least_key_tiles))));
  }

 private:
  // The count of keys only has to be near the truth.
  DEVICE void take(const Params& p, const Tasks& tasks, Span own) {
    const auto reach = [&](int token) { return reach_of<Side::kQuery, kHasSegments>(p, batch, token).span; };
    const Span keys = kHasSegments ? Span{reach(own.begin).begin, reach(own.end - 1).end}
                                   : reach_of_tile<Side::kQuery, false>(p, batch, own.begin, own.end - own.begin);
    tokens = own;
    key_tiles = ceil_div(max(keys.end - keys.begin, 0), tasks.tile_keys);
  }
};

// Tasks are sorted by class, of which there are eight for each doubling of the cost. Within a class, the tiles of a
// sequence stay near each other, and so share their keys in L2.
inline constexpr int kCostClasses = 256;
DEVICE int class_of(u32 cost) { return kCostClasses - 1 - ((__float_as_uint(cost) - __float_as_uint(1)) >> 20); }

// Calls visit(task) for this thread's tasks, between barriers. Most threads have no other than their `first`.
template <typename Visit>
DEVICE void for_all(const Params& p, const Tasks& tasks, const UnsplitTask& first, Visit visit) {
  __syncthreads();
#pragma unroll 1
  for (u32 index = threadIdx.x; index < u32(p.batch) * tasks.tiles; index += kListingThreads) {
    const UnsplitTask task = index < kListingThreads ? first : UnsplitTask(p, tasks, index);
    task.for_each(p, tasks, visit);
  }
  __syncthreads();
}

DEVICE void write_list(const Params& p, const Tasks& tasks) {
  __shared__ u64 total_cost;
  __shared__ u32 count, longest, slots, merges, class_ends[kCostClasses];
  if (threadIdx.x == 0) total_cost = count = longest = slots = merges = 0;
  if (threadIdx.x < kCostClasses) class_ends[threadIdx.x] = 0;
  const UnsplitTask first(p, tasks, threadIdx.x);

  int budget = 0;
  u64 own_cost = 0;
  for_all(p, tasks, first, [&](const UnsplitTask& task) { own_cost += task.cost(); });
  // Shared memory adds 64 bits by trial and error, so each warp does that only once.
  if (const u64 cost = warp_sum(own_cost); lane_index() == 0 && cost) atomicAdd(&total_cost, cost);
  if (tasks.slots) {
    // One task for each block that the card holds is best, if those come out even. Otherwise smaller ones fill gaps.
    const int wave = min(tasks.wave, tasks.slots);
    for_all(p, tasks, first, [&](const UnsplitTask& task) {
      const int splits = task.splits(tasks, wave, total_cost);
      atomicAdd(&count, splits);
      atomicMax(&longest, task.cost(splits) - task.kFixedCost);
    });
    budget = count <= wave && 4 * u64(longest) * wave <= 5 * total_cost ? wave : tasks.slots;
  }

  for_all(p, tasks, first, [&](const UnsplitTask& task) {
    const int splits = task.splits(tasks, budget, total_cost);
    atomicAdd(&class_ends[class_of(task.cost(splits))], splits);
  });
#pragma unroll 1
  for (int index = threadIdx.x, before = 0; threadIdx.x < 32 && index < kCostClasses; index += 32) {
    const int size = class_ends[index], end = before + warp_running_sum(size);
    class_ends[index] = end - size;
    before = __shfl_sync(kAllLanes, end, 31);
  }
  for_all(p, tasks, first, [&](const UnsplitTask& unsplit) {
    const int splits = unsplit.splits(tasks, budget, total_cost), slot = splits > 1 ? atomicAdd(&slots, splits) : 0;
    Task task{unsplit.tokens, unsplit.batch, unsplit.sequence, 0, splits, slot};
    if (splits > 1) tasks.merges[atomicAdd(&merges, 1)] = task;
    Task* const listed = tasks.list + atomicAdd(&class_ends[class_of(unsplit.cost(splits))], splits);
    for (; task.split < splits; ++task.split) listed[task.split] = task;
  });
  if (threadIdx.x == 0) *tasks.counts = {int(class_ends[kCostClasses - 1]), int(merges), 0};
}

extern "C" __global__ __launch_bounds__(kListingThreads, 1) void list_tasks(const __grid_constant__ Params p,
                                                                            const __grid_constant__ Tasks tasks) {
  let_next_kernel_start();
  await_previous_kernel();
  write_list(p, tasks);
}

extern "C" __global__ __launch_bounds__(32 * kMergeWarps) void merge_tasks(const __grid_constant__ Params p,
                                                                           const __grid_constant__ Tasks tasks) {
  await_previous_kernel();
  const u32 merges = tasks.counts->merges, rows = tasks.tile_tokens * p.heads, all_warps = gridDim.x * kMergeWarps;
  // Where there are few rows, each is spread over more warps.
  int across = 32;
  while (across > 2 && (2 * across >= kValueSize || 2 * merges * rows * merging_warps(across) <= all_warps))
    across /= 2;
  const u32 parts = merging_warps(across);
  for (u32 warp = blockIdx.x * kMergeWarps + threadIdx.x / 32; warp < merges * rows * parts; warp += all_warps) {
    const Task task = tasks.merges[warp / parts / rows];
    const u32 row = warp / parts % rows;
    const int token = task.tokens.begin + row / p.heads, head = row % p.heads;
    if (token >= task.tokens.end) continue;
    merge_row(p, tasks.partials, {task.slot, task.slot + task.splits}, rows, row, row_index(p, task.batch, token, head),
              sink_of(p, task.batch, head), warp % parts, across);
  }
}

}  // namespace jaxflash::cuda
