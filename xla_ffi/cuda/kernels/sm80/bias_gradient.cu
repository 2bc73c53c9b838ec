// The gradient of the bias, in a fixed order: a block owns a tile of it, and walks all that broadcasts onto that tile.
#include "common/sharers.cuh"
#include "sm80/strip_gradient.cuh"

namespace jaxflash::cuda::sm80 {

using QueryTile = Tile<kQueries, kHeadWidth>;
using DOutTile = Tile<kQueries, kValueWidth>;
using KeyTile = Tile<kKeys, kHeadWidth>;
using ValueTile = Tile<kKeys, kValueWidth>;
static_assert(QueryTile::kBytes + DOutTile::kBytes + KeyTile::kBytes + ValueTile::kBytes == kSharedBytes);
static_assert(!kFactoredScores && kQueries == 16 * kWarps && sizeof(float) * kQueries * kKeys <= kSharedBytes);

struct Corner {
  int batch, head, first_query, first_key;
};

// The block's index counts along the axes that the bias has, and `step` along those that it broadcasts on. Returns
// whether there is such a step.
DEVICE bool locate(const Params& p, u32 step, Corner& corner) {
  SharerCounters counters{blockIdx.x, step};
  const int first_key = counters.take(ceil_div(p.keys, kKeys), p.bias_strides.key) * kKeys;
  const int first_query = counters.take(ceil_div(p.queries, kQueries), p.bias_strides.query) * kQueries;
  const auto [batch, head] = counters.take_sharer(p);
  corner = {batch, head, first_query, first_key};
  return counters.broadcast == 0;
}

DEVICE void add_step(const Params& p, const Corner& corner, float (&sum)[kKeys / 2]) {
  const auto [batch, head, first_query, first_key] = corner;
  const Span span = reach_of_tile<Side::kQuery, kHasSegments>(p, batch, first_query, kQueries);
  if (span.end <= first_key || first_key + kKeys <= span.begin) return;
  u32 content = kSomeTrue;
  if constexpr (kHasMask) {
    content = tile_content(p, batch, head, {first_query, first_query + kQueries}, {first_key, first_key + kKeys});
  }
  if (!(content & kSomeTrue)) return;

  const QueryTile queries{shared_address(dynamic_shared_memory())};
  const DOutTile d_out{queries.end()};
  const KeyTile keys{d_out.end()};
  const ValueTile values{keys.end()};
  const Span present{0, length<Side::kQuery>(p, batch)};
  fetch_tokens<kHeadSize>(queries, p.query, batch, p.queries, p.heads, head, first_query, present);
  fetch_tokens<kValueSize>(d_out, p.d_out, batch, p.queries, p.heads, head, first_query, present);
  fetch_tokens<kHeadSize>(keys, p.key, batch, p.keys, p.kv_heads, head / p.group, first_key, span);
  fetch_tokens<kValueSize>(values, p.value, batch, p.keys, p.kv_heads, head / p.group, first_key, span);
  commit_copies();

  const u32 first_row = 16 * warp_index();
  Line<Side::kQuery> lines[2];
  RowStats stats[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    lines[half].set_token(p, batch, first_query + first_row + fragment_row(half));
    lines[half].set_head(p, batch, head);
    stats[half] = RowStats::load(p, RowStats::index(p, batch, head, lines[half].token));
  }
  await_copies();
  queries.settle(), d_out.settle(), keys.settle(), values.settle();
  __syncthreads();

  float dots[1][kKeys / 2] = {}, d_weights[1][kKeys / 2] = {};
  multiply<Over::kHead, kHeadSize>(dots, View<QueryTile>{queries, first_row}.left(),
                                   View<KeyTile>{keys}.right_transposed());
  multiply<Over::kHead, kValueSize>(d_weights, View<DOutTile>{d_out, first_row}.left(),
                                    View<ValueTile>{values}.right_transposed());
  __syncthreads();
  hide<kKeys>(p, dots[0], lines, first_key, content & kSomeFalse);
  // A branch that is never taken keeps the compiler from starting all loads of the bias at once, which would spill.
#pragma unroll
  for (int first = 0; first < kKeys / 2; first += 8) {
    if (anew(gridDim.x) == 0) continue;
    differentiate<16>(
        p, lines, first_key + 2 * first, reinterpret_cast<float (&)[8]>(dots[0][first]),
        reinterpret_cast<float (&)[8]>(d_weights[0][first]), [&](int i) { return stats[row_of(i)]; },
        [&](int i, const PairGradient& low, const PairGradient& high) {
          sum[first + i] += low.d_bias, sum[first + i + 1] += high.d_bias;
        });
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void bias_gradient(const __grid_constant__ Params p) {
  float sum[kKeys / 2] = {};
  Corner corner;
  for (u32 step = 0; locate(p, step, corner); ++step) add_step(p, corner, sum);

  auto& tile = *reinterpret_cast<float (*)[kQueries][kKeys]>(dynamic_shared_memory());
#pragma unroll
  for (int i = 0; i < kKeys / 2; ++i) tile[16 * warp_index() + fragment_row(row_of(i))][column_of(i)] = sum[i];
  __syncthreads();

  // An axis that the bias lacks is summed over here, and has no stride.
  const Strides& strides = p.bias_strides;
  const int rows_summed = strides.query ? 1 : kQueries, columns_summed = strides.key ? 1 : kKeys;
  const int rows = strides.query ? min(kQueries, p.queries - corner.first_query) : 1;
  const int columns = strides.key ? min(kKeys, p.keys - corner.first_key) : 1;
  float* to = p.d_bias + plane_offset(strides, corner.batch, corner.head) + i64(corner.first_query) * strides.query +
              corner.first_key * strides.key;
  for (int index = thread_index(); index < rows * kKeys; index += kThreads) {
    const int row = index / kKeys, column = index % kKeys;
    if (column >= columns) continue;
    float total = 0;
#pragma unroll 1
    for (int down = 0; down < rows_summed; ++down) {
      float part = 0;
#pragma unroll 1
      for (int across = 0; across < columns_summed; ++across) part += tile[row + down][column + across];
      total += part;
    }
    to[i64(row) * strides.query + column * strides.key] = total;
  }
}

}  // namespace jaxflash::cuda::sm80
