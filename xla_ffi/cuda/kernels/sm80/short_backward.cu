// The whole backward pass for sequences that fit in one tile, with each array read once.
//
// A block finishes one head at a time. It walks the heads of a group, whose dK and dV it sums, or with kWantsBias some
// of the batch entries and heads that share a plane of the bias, whose gradient it sums. Other blocks on the same
// multiprocessor cover the wait for its loads.
#include "common/clearing.cuh"
#include "common/sharers.cuh"
#include "sm80/strip_gradient.cuh"
#include "sm80/sums.cuh"

namespace jaxflash::cuda::sm80 {

inline constexpr int kTokens = 16 * kWarps;
inline constexpr int kKeysAtOnce = kParts == 1 && kTokens % 32 == 0 ? 32 : 16;

using HeadTile = Tile<kTokens, kHeadWidth>;
using ValueTile = Tile<kTokens, kValueWidth>;
using PairTile = Tile<kTokens, kTokens>;

struct Memory {
  static constexpr int kTileBytes = 2 * (HeadTile::kBytes + ValueTile::kBytes + PairTile::kBytes);
  static_assert(kTileBytes + kWarps * sizeof(float2) + sizeof(u32) == kSharedBytes);

  HeadTile queries{shared_address(dynamic_shared_memory())}, keys{queries.end()};
  ValueTile d_out{keys.end()}, values{d_out.end()};
  PairTile weights{values.end()}, d_dots{weights.end()};

  // Each warp's share of the gradients of the sink and the scale.
  DEVICE float2* head_sums() const { return reinterpret_cast<float2*>(dynamic_shared_memory() + kTileBytes); }
  DEVICE u32& drawn() const { return *reinterpret_cast<u32*>(head_sums() + kWarps); }
};

DEVICE int own_query(int half) { return 16 * warp_index() + fragment_row(half); }

// This thread's share of a query's sum(dO * O).
DEVICE float out_dot(const Params& p, Sharer own, int query) {
  constexpr int kVectors = kValueSize * sizeof(Element) / 16;
  const i64 row = row_index(p, own.batch, min(query, p.queries - 1), own.head) * kVectors;
  float dot = 0;
#pragma unroll
  for (int first = 0; first < kVectors; first += 4) {
    const int vector = first + lane_index() % 4;
    if (vector < kVectors)
      dot += vector_dot(__ldg(static_cast<const uint4*>(p.out) + row + vector),
                        __ldg(static_cast<const uint4*>(p.d_out) + row + vector));
  }
  return dot;
}

// Leaves the weights of this warp's queries, and the gradient of their dot products, in shared memory. Returns this
// thread's share of the scale's gradient.
DEVICE float rebuild_pairs(const Params& p, const Memory& memory, Sharer own, const Line<Side::kQuery> (&lines)[2],
                           const RowStats (&stats)[2], float (&d_bias)[kTokens / 2]) {
  constexpr int N = kKeysAtOnce;
  const u32 row = 16 * warp_index();
  float d_scale = 0;
#pragma unroll
  for (u32 first = 0; first < kTokens; first += N) {
    float dots[1][N / 2] = {}, d_weights[1][N / 2] = {};
    multiply<Over::kHead, kHeadSize>(dots, View<HeadTile>{memory.queries, row}.left(),
                                     View<HeadTile>{memory.keys, first}.right_transposed());
    multiply<Over::kHead, kValueSize>(d_weights, View<ValueTile>{memory.d_out, row}.left(),
                                      View<ValueTile>{memory.values, first}.right_transposed());
    factor_scores<N>(p, dots[0], lines, first);
    hide<N>(p, dots[0], lines, first, true);
    recentre(p, dots[0], stats, [&](int half) { return QueryPlace{own.batch, own_query(half), own.head}; });
    Operand weights[N / 16], d_dots[N / 16];
    differentiate<N>(
        p, lines, first, dots[0], d_weights[0], [&](int i) { return stats[row_of(i)]; },
        [&](int i, const PairGradient& low, const PairGradient& high) {
          weights[i / 8].set(i, low.weight, high.weight);
          d_dots[i / 8].set(i, low.d_dot, high.d_dot);
          d_bias[first / 2 + i] += low.d_bias, d_bias[first / 2 + i + 1] += high.d_bias;
          if constexpr (!kPlainScale) d_scale += low.d_scale + high.d_scale;
        });
#pragma unroll
    for (int n = 0; n < N / 16; ++n) {
      View<PairTile, N>{memory.weights, row, first}.store(0, n, weights[n]);
      View<PairTile, N>{memory.d_dots, row, first}.store(0, n, d_dots[n]);
    }
  }
  return d_scale;
}

// Does one head, but for the products that give dK and dV.
DEVICE void visit_head(const Params& p, const Memory& memory, Sharer own, bool has_keys, float (&d_bias)[kTokens / 2]) {
  const auto [batch, head] = own;
  const Span queries{0, length<Side::kQuery>(p, batch)}, keys{0, length<Side::kKey>(p, batch)};
  fetch_tokens<kHeadSize>(memory.queries, p.query, batch, p.queries, p.heads, head, 0, queries);
  fetch_tokens<kValueSize>(memory.d_out, p.d_out, batch, p.queries, p.heads, head, 0, queries);
  if (!has_keys) {
    fetch_tokens<kHeadSize>(memory.keys, p.key, batch, p.keys, p.kv_heads, head / p.group, 0, keys);
    fetch_tokens<kValueSize>(memory.values, p.value, batch, p.keys, p.kv_heads, head / p.group, 0, keys);
  }
  commit_copies();

  // All loads come first, so that they wait together.
  const Residuals residuals[] = {Residuals::of(p, batch, own_query(0), head),
                                 Residuals::of(p, batch, own_query(1), head)};
  const float out_dots[] = {out_dot(p, own, own_query(0)), out_dot(p, own, own_query(1))};
  Line<Side::kQuery> lines[2];
  RowStats stats[2];
  float d_sink = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    stats[half] = RowStats::of(p, batch, own_query(half), residuals[half], quad_sum(out_dots[half]));
    lines[half].set_token(p, batch, own_query(half));
    lines[half].set_head(p, batch, head);
    if (lane_index() % 4 == 0) d_sink -= stats[half].sink_weight(sink_of(p, batch, head)) * stats[half].delta;
  }
  await_copies();
  memory.queries.settle(), memory.d_out.settle();
  if (!has_keys) memory.keys.settle(), memory.values.settle();
  __syncthreads();

  const float d_scale = rebuild_pairs(p, memory, own, lines, stats, d_bias);
  const bool sums_head = p.d_sinks || p.d_scales;
  if (sums_head) memory.head_sums()[warp_index()] = {warp_sum(d_sink), warp_sum(d_scale)};
  __syncthreads();

  if (sums_head && thread_index() == 0) {
    float2 sum{};
    for (int warp = 0; warp < kWarps; ++warp) sum.x += memory.head_sums()[warp].x, sum.y += memory.head_sums()[warp].y;
    if (p.d_sinks) p.d_sinks[i64(batch) * p.heads + head] = sum.x;
    if (p.d_scales) p.d_scales[i64(batch) * p.heads + head] = sum.y * p.scale;
  }
  if (p.d_query) {
    Piece<kTokens, kHeadWidth> d_query;
    d_query.add_product<false>(memory.d_dots, memory.keys);
    d_query.store<kHeadSize>(p.d_query, batch, p.queries, p.heads, head, 0, dot_factor(p));
  }
}

// Does `count` heads of one group, from `first`.
DEVICE void visit_group(const Params& p, const Memory& memory, Sharer first, int count, float (&d_bias)[kTokens / 2]) {
  Piece<kTokens, kHeadWidth> d_key;
  Piece<kTokens, kValueWidth> d_value;
#pragma unroll 1
  for (int member = 0; member < count; ++member) {
    visit_head(p, memory, {first.batch, first.head + member}, member > 0, d_bias);
    if (p.d_key) d_key.add_product<true>(memory.d_dots, memory.queries);
    if (p.d_value) d_value.add_product<true>(memory.weights, memory.d_out);
    __syncthreads();
  }
  const int kv_head = first.head / p.group;
  if (p.d_key) d_key.store<kHeadSize>(p.d_key, first.batch, p.keys, p.kv_heads, kv_head, 0, dot_factor(p));
  if (p.d_value) d_value.store<kValueSize>(p.d_value, first.batch, p.keys, p.kv_heads, kv_head, 0, weight_factor(p));
}

// `planes` and `sharers` concern kWantsBias: the bias's planes, and how many heads of all batch entries share each.
// With `counters`, one for each plane, a block draws all but its first, so one that starts late delays nothing.
extern "C" __global__ __launch_bounds__(kThreads, kResident) void short_backward(const __grid_constant__ Params p,
                                                                                 u32 planes, u32 sharers,
                                                                                 u32* counters) {
  await_previous_kernel();
  const Memory memory;
  float d_bias[kTokens / 2] = {};
  if constexpr (!kWantsBias) {
    const Sharer first{int(blockIdx.x / p.kv_heads), int(blockIdx.x % p.kv_heads) * p.group};
    visit_group(p, memory, first, kGrouped ? p.group : 1, d_bias);
  } else {
    static_assert(!kWantsBias || !kGrouped);
    const u32 plane = blockIdx.x % planes;
#pragma unroll 1
    for (u32 index = blockIdx.x / planes; index < sharers; index += gridDim.x / planes) {
      const u32 drawn = counters && thread_index() == 0 ? atomicAdd(counters + plane, 1) : 0;
      visit_group(p, memory, sharer_of(p, plane, index), 1, d_bias);
      if (!counters) continue;
      if (thread_index() == 0) memory.drawn() = drawn;
      __syncthreads();
      index = memory.drawn();
    }

    const auto [batch, head] = sharer_of(p, plane, 0);
    const Strides& strides = p.bias_strides;
    float* const sums = static_cast<float*>(p.d_bias) + plane_offset(strides, batch, head);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int query = own_query(row_of(i)), key = column_of(i);
      if (query < p.queries && key < p.keys) atomic_add(sums + query * strides.query + key * strides.key, d_bias[i]);
    }
  }
}

}  // namespace jaxflash::cuda::sm80
