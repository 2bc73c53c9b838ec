// The forward pass for a few queries. Small blocks, often of one warp, stream the keys that are dealt to their split.
#include "common/splits.cuh"
#include "ptx/overlap.cuh"
#include "sm80/attention.cuh"

namespace jaxflash::cuda::sm80 {

// How many tiles of keys a batch entry's queries may see. The cap keeps sums and products of these in 32 bits.
DEVICE u32 tiles_of_entry(const Params& p, int batch) {
  if (batch >= p.batch) return 0;
  const Span span =
      kHasSegments ? Span{0, length<Side::kKey>(p, batch)} : reach_of_tile<Side::kQuery, false>(p, batch, 0, p.queries);
  return min(ceil_div(span.end, kKeys) - span.begin / kKeys, kMaxSplitWeight);
}

struct Entry {
  int batch;    // p.batch if there is none
  Span splits;  // counted over all batch entries
};

// Shares the budget among the batch entries, and finds the first that `is_sought`. Every warp works this out for
// itself, with a lane for each entry, which is quicker than a kernel before this one would be.
template <typename IsSought>
DEVICE Entry find_entry(const Params& p, const Splits& splits, IsSought is_sought) {
  const auto share = [&](u32 tiles, u32 of_budget) {
    return clamp(min(of_budget, tiles / kMinSplitTiles), 1, splits.most);
  };
  if (p.batch == 1) {
    const Entry only{0, {0, share(tiles_of_entry(p, 0), splits.budget)}};
    return is_sought(only) ? only : Entry{1};
  }
  u32 total = 0, longest = 0;
  for (int first = 0; first < p.batch; first += 32) {
    const u32 tiles = tiles_of_entry(p, first + lane_index());
    total += __reduce_add_sync(kAllLanes, tiles), longest = max(longest, __reduce_max_sync(kAllLanes, tiles));
  }
  const u32 budget = longest * p.batch <= total + total / 4 ? splits.even_budget : splits.budget;

  for (int first = 0, before = 0; first < p.batch; first += 32) {
    const u32 tiles = tiles_of_entry(p, first + lane_index());
    const int count = share(tiles, budget * tiles / max(total, 1u));
    const int end = before + warp_running_sum(count);
    if (const u32 found = __ballot_sync(kAllLanes, is_sought(Entry{first + lane_index(), {end - count, end}}))) {
      const int lane = __ffs(found) - 1;
      return {first + lane, {__shfl_sync(kAllLanes, end - count, lane), __shfl_sync(kAllLanes, end, lane)}};
    }
    before = __shfl_sync(kAllLanes, end, 31);
  }
  return {p.batch};
}

// Does one split, for one tile of one KV head's rows. Returns false if there is no such job, nor any later one.
DEVICE bool take_job(const Params& p, const Splits& splits, u32 job) {
  // Neighbouring jobs read the same tokens, whose KV heads are neighbours in memory.
  const u32 row_block = job % splits.row_blocks, kv_head = job / splits.row_blocks % p.kv_heads;
  const int split = job / splits.row_blocks / p.kv_heads;
  Entry entry{split, {split, split + 1}};
  if (splits.budget) entry = find_entry(p, splits, [&](const Entry& other) { return split < other.splits.end; });
  if (entry.batch >= p.batch) return false;

  const QueryBlock block{entry.batch, int(kv_head), row_block * kQueries};
  const int count = entry.splits.end - entry.splits.begin;
  Attention attention;
  attention.run(p, block, split - entry.splits.begin, count);
  if (count == 1) {
    attention.store(p, block);
  } else {
    block.for_own_rows(p, [&](int strip, int half, QueryRow row) {
      const i64 index = row.token < p.queries ? row_index(p, split, row.token, row.head) : -1;
      store_partial(splits.partials, index, attention.softmax[strip], attention.out[strip], half, own_slice());
    });
  }
  return true;
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void decode(const __grid_constant__ Params p, Splits splits) {
  await_previous_kernel();
  if (splits.budget) let_next_kernel_start();
#pragma unroll 1
  for (u32 job = blockIdx.x; take_job(p, splits, job) && (job += gridDim.x) < splits.most_jobs;) __syncthreads();
}

extern "C" __global__ __launch_bounds__(32 * kMergeWarps) void merge_splits(const __grid_constant__ Params p,
                                                                            Splits splits, int across) {
  const u32 parts = merging_warps(across), rows = p.queries * p.heads;
  const u32 warp = blockIdx.x * kMergeWarps + threadIdx.x / 32, row = warp / parts, batch = row / rows;
  if (batch >= p.batch) return;
  const Span own = find_entry(p, splits, [&](const Entry& entry) { return entry.batch == batch; }).splits;
  const float sink = sink_of(p, batch, row % p.heads);

  // One block waits even with nothing to merge, or what follows could start before the splits have ended.
  const bool is_whole = own.end - own.begin == 1;
  if (!is_whole || blockIdx.x == 0) await_previous_kernel();
  if (is_whole) return;
  merge_row(p, splits.partials, own, rows, row - batch * rows, row, sink, warp % parts, across);
}

}  // namespace jaxflash::cuda::sm80
