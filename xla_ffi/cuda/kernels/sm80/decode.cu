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
  u32 total = 0;
  for (int first = 0; first < p.batch; first += 32)
    total += __reduce_add_sync(kAllLanes, tiles_of_entry(p, first + lane_index()));

  for (int first = 0, before = 0; first < p.batch; first += 32) {
    const u32 tiles = tiles_of_entry(p, first + lane_index());
    const int count = share(tiles, splits.budget * tiles / max(total, 1u));
    const int end = before + warp_running_sum(count);
    if (const u32 found = __ballot_sync(kAllLanes, is_sought(Entry{first + lane_index(), {end - count, end}}))) {
      const int lane = __ffs(found) - 1;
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
  Entry entry{split, {split, split + 1}};
  if (splits.budget) {
    let_next_kernel_start();
    entry = find_entry(p, splits, [&](const Entry& other) { return split < other.splits.end; });
  }
  if (entry.batch >= p.batch) return;

  const QueryBlock block{entry.batch, int(kv_head), row_block * kQueries};
  const int count = entry.splits.end - entry.splits.begin;
  Attention attention;
  attention.run(p, block, split - entry.splits.begin, count);
  if (count == 1) return attention.store(p, block);

  block.for_own_rows(p, [&](int strip, int half, QueryRow row) {
    const Softmax& softmax = attention.softmax[strip];
    const float2 state{softmax.pivot[half], quad_sum(softmax.sum[half])};
    const i64 index = row_index(p, split, row.token, row.head);
    if (row.token >= p.queries) return;
    store_row<kValueSize>(splits.outputs + index * kValueSize, attention.out[strip], half, 1);
    if (lane_index() % 4 == 0) reinterpret_cast<float2*>(splits.softmax)[index] = state;
  });
}

// Four columns of a row's output over some of its keys.
struct Partial {
  float pivot = Softmax::kNoPivot, sum = 0;
  float4 out = {};

  // Takes a pivot that is no lower than the present one.
  DEVICE void raise_to(float top) {
    const float shrink = fast_exp(pivot - top);
    *this = {top, sum * shrink, {out.x * shrink, out.y * shrink, out.z * shrink, out.w * shrink}};
  }

  // Takes in one with the same pivot.
  DEVICE void add(const Partial& other) {
    sum += other.sum;
    out = {out.x + other.out.x, out.y + other.out.y, out.z + other.out.z, out.w + other.out.w};
  }

  // Takes in those of all lanes that are a multiple of `across` away.
  DEVICE void add_lanes(int across) {
    float top = pivot;
    for (int lanes = across; lanes < 32; lanes *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, lanes));
    raise_to(top);
    for (int lanes = across; lanes < 32; lanes *= 2) {
      const auto swap = [&](float x) { return __shfl_xor_sync(kAllLanes, x, lanes); };
      add({top, swap(sum), {swap(out.x), swap(out.y), swap(out.z), swap(out.w)}});
    }
  }
};

// Merges the splits in a fixed order, and adds the sink. A warp has `across` lanes side by side in one row, and spreads
// the rest over the splits, so that few loads follow one another.
extern "C" __global__ __launch_bounds__(32 * kMergeWarps) void merge_splits(const __grid_constant__ Params p,
                                                                            Splits splits, int across) {
  constexpr int kLoadsAtOnce = 8;
  const u32 warps_per_row = ceil_div(kValueSize, 4 * across), rows = p.queries * p.heads;
  const u32 warp = blockIdx.x * kMergeWarps + threadIdx.x / 32, row = warp / warps_per_row, batch = row / rows;
  if (batch >= p.batch) return;
  const int column = 4 * (warp % warps_per_row * across + (lane_index() & (across - 1))), down = 32 / across;
  const Span own = find_entry(p, splits, [&](const Entry& entry) { return entry.batch == batch; }).splits;
  const float sink = sink_of(p, batch, row % p.heads);
  const int own_first = own.begin + lane_index() / across;

  // Even a warp with nothing to merge waits, or what follows could start before the splits have ended.
  await_previous_kernel();
  if (own.end - own.begin == 1) return;
  Partial total;
  for (int first = own_first; first < own.end && column < kValueSize; first += down * kLoadsAtOnce) {
    Partial partials[kLoadsAtOnce];
    float top = total.pivot;
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const i64 index = i64(min(first + i * down, own.end - 1)) * rows + (row - batch * rows);
      const float2 state = reinterpret_cast<const float2*>(splits.softmax)[index];
      partials[i] = {state.x, state.y, *reinterpret_cast<const float4*>(splits.outputs + index * kValueSize + column)};
      top = fmaxf(top, state.x);
    }
    total.raise_to(top);
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      if (first + i * down >= own.end) partials[i].pivot = -infinity();
      partials[i].raise_to(top);
      total.add(partials[i]);
    }
  }
  total.add_lanes(across);
  if (lane_index() >= across || column >= kValueSize) return;

  const RowResult result = Softmax::finish(p, total.pivot, total.sum, sink);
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
