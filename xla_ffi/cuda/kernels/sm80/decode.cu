// The forward pass for a few queries. Small blocks, often of one warp, stream the keys that are dealt to their split.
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

// Shares the budget among the batch entries, and finds whose a split is. Every warp works this out for itself, with a
// lane for each entry, which is quicker than a kernel before this one would be.
DEVICE Entry owner_of(const Params& p, const Splits& splits, int split) {
  if (!splits.budget) return {split, {split, split + 1}};
  const auto share = [&](u32 tiles, u32 of_budget) {
    return clamp(min(of_budget, tiles / kMinSplitTiles), 1, splits.most);
  };
  if (p.batch == 1) {
    const int count = share(tiles_of_entry(p, 0), splits.budget);
    return {split >= count, {0, count}};
  }
  u32 total = 0;
  for (int first = 0; first < p.batch; first += 32)
    total += __reduce_add_sync(kAllLanes, tiles_of_entry(p, first + lane_index()));

  for (int first = 0, before = 0; first < p.batch; first += 32) {
    const u32 tiles = tiles_of_entry(p, first + lane_index());
    const int count = share(tiles, splits.budget * tiles / max(total, 1u));
    int end = count;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int lower = __shfl_up_sync(kAllLanes, end, step);
      if (lane_index() >= step) end += lower;
    }
    end += before;
    if (const u32 later = __ballot_sync(kAllLanes, split < end)) {
      const int lane = __ffs(later) - 1;
      return {first + lane, {__shfl_sync(kAllLanes, end - count, lane), __shfl_sync(kAllLanes, end, lane)}};
    }
    before = __shfl_sync(kAllLanes, end, 31);
  }
  return {p.batch};
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void decode(const __grid_constant__ Params p, Splits splits) {
  // Neighbouring blocks read the same tokens, whose KV heads are neighbours in memory.
  const u32 row_block = blockIdx.x % splits.row_blocks, kv_head = blockIdx.x / splits.row_blocks % p.kv_heads;
  const int split = blockIdx.x / splits.row_blocks / p.kv_heads;
  await_previous_kernel();
  if (splits.budget) let_next_kernel_start();
  const Entry entry = owner_of(p, splits, split);
  if (entry.batch >= p.batch) return;
  if (splits.budget && split == entry.splits.begin && row_block + kv_head + thread_index() == 0)
    splits.of_entry[entry.batch] = entry.splits;

  const QueryBlock block{entry.batch, int(kv_head), row_block * kQueries};
  const int count = entry.splits.end - entry.splits.begin;
  Attention attention;
  attention.run(p, block, split - entry.splits.begin, count);
  if (count == 1) return attention.store(p, block);

  block.for_own_rows(p, [&](int strip, int half, QueryRow row) {
    const Softmax& softmax = attention.softmax[strip];
    const float2 state{softmax.reference[half], quad_sum(softmax.sum[half])};
    const i64 index = row_index(p, split, row.token, row.head);
    if (row.token >= p.queries) return;
    store_row<kValueSize>(splits.outputs + index * kValueSize, attention.out[strip], half, 1);
    if (lane_index() % 4 == 0) reinterpret_cast<float2*>(splits.softmax)[index] = state;
  });
}

// Four columns of a row's output over some of its keys.
struct Partial {
  float reference = Softmax::kNoReference, sum = 0;
  float4 out = {};

  DEVICE void add(const Partial& other) {
    const float top = fmaxf(reference, other.reference);
    const float own = Softmax::exp_of_units(reference - top), theirs = Softmax::exp_of_units(other.reference - top);
    const auto mix = [&](float a, float b) { return a * own + b * theirs; };
    *this = {top,
             mix(sum, other.sum),
             {mix(out.x, other.out.x), mix(out.y, other.out.y), mix(out.z, other.out.z), mix(out.w, other.out.w)}};
  }

  DEVICE Partial of_lane_xor(int lanes) const {
    const auto swap = [&](float x) { return __shfl_xor_sync(kAllLanes, x, lanes); };
    return {swap(reference), swap(sum), {swap(out.x), swap(out.y), swap(out.z), swap(out.w)}};
  }
};

// Merges the splits in a fixed order, and adds the sink. A warp has `across` lanes side by side in one row, and spreads
// the rest over the splits, so that few loads follow one another.
extern "C" __global__ __launch_bounds__(32 * kMergeWarps) void merge_splits(const __grid_constant__ Params p,
                                                                            Splits splits, int across) {
  constexpr int kLoadsAtOnce = 8;
  const u32 warps_per_row = ceil_div(kValueSize, 4 * across), rows = p.queries * p.heads;
  const u32 warp = blockIdx.x * kMergeWarps + threadIdx.x / 32, row = warp / warps_per_row, batch = row / rows;
  await_previous_kernel();
  let_next_kernel_start();
  if (batch >= p.batch) return;
  const Span own = splits.of_entry[batch];
  const float sink = sink_of(p, batch, row % p.heads);
  if (own.end - own.begin == 1) return;

  const int column = 4 * (warp % warps_per_row * across + lane_index() % across), down = 32 / across;
  Partial total;
  for (int first = own.begin + lane_index() / across; first < own.end; first += down * kLoadsAtOnce) {
    Partial partials[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      if (first + i * down >= own.end || column >= kValueSize) continue;
      const i64 index = i64(first + i * down) * rows + row % rows;
      const float2 state = reinterpret_cast<const float2*>(splits.softmax)[index];
      partials[i] = {state.x, state.y, *reinterpret_cast<const float4*>(splits.outputs + index * kValueSize + column)};
    }
#pragma unroll
    for (const Partial& partial : partials) total.add(partial);
  }
  for (int lanes = across; lanes < 32; lanes *= 2) total.add(total.of_lane_xor(lanes));
  if (lane_index() >= across || column >= kValueSize) return;

  const RowResult result = Softmax::finish(p, total.reference, total.sum, sink);
  const float4 out{total.out.x * result.factor, total.out.y * result.factor, total.out.z * result.factor,
                   total.out.w * result.factor};
  Element* to = static_cast<Element*>(p.out) + i64(row) * kValueSize + column;
  if constexpr (kParts > 1) {
    *reinterpret_cast<float4*>(to) = out;
  } else {
    *reinterpret_cast<uint2*>(to) = {pack<Part>(out.x, out.y), pack<Part>(out.z, out.w)};
  }
  if (column == 0) store_residuals(p, row, result);
}

}  // namespace jaxflash::cuda::sm80
