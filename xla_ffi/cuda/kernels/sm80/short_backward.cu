// The whole backward pass for sequences that fit in one tile, with each array read once.
//
// A block finishes one head at a time. It walks the heads of a group, whose dK and dV it sums, or with kWantsBias some
// of the batch entries and heads that share a plane of the bias, whose gradient it sums. Other blocks on the same
// multiprocessor cover the wait for its loads.
#include "common/clearing.cuh"
#include "sm80/short.cuh"
#include "sm80/strip_gradient.cuh"
#include "sm80/sums.cuh"

namespace jaxflash::cuda::sm80 {

// Float32's parts leave few registers, and so do the sums of a group's wide dK and dV.
inline constexpr bool kCrowded = kParts > 1 || (kGrouped && kHeadWidth + kValueWidth > 192);
inline constexpr int kKeysAtOnce = !kCrowded && kTokens % 32 == 0 ? 32 : 16;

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

// What a block keeps from one head to the next.
struct Bias {
  HeldBias values;
  float gradient[kTokens / 2] = {};
};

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
DEVICE float rebuild_pairs(const Params& p, const Memory& memory, Sharer own, const OwnQueries& queries,
                           const RowStats (&stats)[2], Bias& bias) {
  constexpr int N = kKeysAtOnce;
  const u32 row = 16 * warp_index();
  const auto& lines = queries.lines;
  float d_scale = 0;
#pragma unroll
  for (u32 first = 0; first < kTokens; first += N) {
    float dots[1][N / 2] = {}, d_weights[1][N / 2] = {};
    multiply<Over::kHead, kHeadSize>(dots, View<HeadTile>{memory.queries, row}.left(),
                                     View<HeadTile>{memory.keys, first}.right_transposed());
    multiply<Over::kHead, kValueSize>(d_weights, View<ValueTile>{memory.d_out, row}.left(),
                                      View<ValueTile>{memory.values, first}.right_transposed());
    factor_scores<N>(p, dots[0], lines, first);
    queries.hide(dots[0], first);
    recentre(p, dots[0], stats, [&](int half) { return QueryPlace{own.batch, own_query(half), own.head}; });
    Operand weights[N / 16], d_dots[N / 16];
    differentiate<N>(
        p, lines, first, dots[0], d_weights[0], [&](int i) { return stats[row_of(i)]; },
        [&](int i) { return bias.values[first / 2 + i]; },
        [&](int i, const PairGradient& low, const PairGradient& high) {
          weights[i / 8].set(i, low.weight, high.weight);
          d_dots[i / 8].set(i, low.d_dot, high.d_dot);
          bias.gradient[first / 2 + i] += low.d_bias, bias.gradient[first / 2 + i + 1] += high.d_bias;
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
DEVICE void visit_head(const Params& p, const Memory& memory, Sharer own, bool has_keys, Bias& bias) {
  const auto [batch, head] = own;
  fetch_head<Side::kQuery, kHeadSize>(p, memory.queries, p.query, own);
  fetch_head<Side::kQuery, kValueSize>(p, memory.d_out, p.d_out, own);
  if (!has_keys) {
    fetch_head<Side::kKey, kHeadSize>(p, memory.keys, p.key, own);
    fetch_head<Side::kKey, kValueSize>(p, memory.values, p.value, own);
  }
  commit_copies();

  // All loads come first, so that they wait together.
  const Residuals residuals[] = {Residuals::of(p, batch, own_query(0), head),
                                 Residuals::of(p, batch, own_query(1), head)};
  const float out_dots[] = {out_dot(p, own, own_query(0)), out_dot(p, own, own_query(1))};
  const OwnQueries queries(p, own);
  if (!kWantsBias || !bias.values.is_loaded) bias.values.load(p, queries.lines);
  RowStats stats[2];
  float d_sink = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    stats[half] = RowStats::of(p, batch, own_query(half), residuals[half], quad_sum(out_dots[half]));
    if (lane_index() % 4 == 0) d_sink -= stats[half].sink_weight(sink_of(p, batch, head)) * stats[half].delta;
  }
  await_copies();
  memory.queries.settle(), memory.d_out.settle();
  if (!has_keys) memory.keys.settle(), memory.values.settle();
  __syncthreads();

  const float d_scale = rebuild_pairs(p, memory, own, queries, stats, bias);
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
DEVICE void visit_group(const Params& p, const Memory& memory, Sharer first, int count, Bias& bias) {
  Piece<kTokens, kHeadWidth> d_key;
  Piece<kTokens, kValueWidth> d_value;
  const int kv_head = kGrouped ? first.head / p.group : first.head;
  const auto store_keys = [&] {
    if (p.d_key) d_key.store<kHeadSize>(p.d_key, first.batch, p.keys, p.kv_heads, kv_head, 0, dot_factor(p));
  };
#pragma unroll 1
  for (int member = 0; member < count; ++member) {
    visit_head(p, memory, {first.batch, first.head + member}, member > 0, bias);
    if (p.d_key) d_key.add_product<true>(memory.d_dots, memory.queries);
    if constexpr (!kGrouped) store_keys();  // which frees its registers
    if (p.d_value) d_value.add_product<true>(memory.weights, memory.d_out);
    __syncthreads();
  }
  if constexpr (kGrouped) store_keys();
  if (p.d_value) d_value.store<kValueSize>(p.d_value, first.batch, p.keys, p.kv_heads, kv_head, 0, weight_factor(p));
}

// Many blocks add to the same plane. So each row goes through shared memory, to be added in whole lines of the cache,
// and the blocks start at different rows.
DEVICE void add_bias_gradient(const Params& p, Sharer own, const Bias& bias) {
  constexpr int kStride = kTokens + 8;
  static_assert(kTokens * kStride * sizeof(float) <= Memory::kTileBytes);
  float* const staged = reinterpret_cast<float*>(dynamic_shared_memory());
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) staged[own_query(row_of(i)) * kStride + column_of(i)] = bias.gradient[i];
  __syncwarp();
  const Strides& strides = p.bias_strides;
  float* const sums = static_cast<float*>(p.d_bias) + plane_offset(strides, own.batch, own.head);
#pragma unroll 4
  for (u32 step = 0; step < 16; ++step) {
    const int query = 16 * warp_index() + (step + own.batch) % 16;
#pragma unroll
    for (int first = 0; first < kTokens; first += 32) {
      const int key = first + lane_index();
      if (query < p.queries && key < p.keys)
        atomic_add(sums + query * strides.query + key * strides.key, staged[query * kStride + key]);
    }
  }
}

// `planes` and `sharers` concern kWantsBias: the bias's planes, and how many heads of all batch entries share each.
// With `counters`, one for each plane, a block draws all but its first, so one that starts late delays nothing.
extern "C" __global__ __launch_bounds__(kThreads, kResident) void short_backward(const __grid_constant__ Params p,
                                                                                 u32 planes, u32 sharers,
                                                                                 u32* counters) {
  await_previous_kernel();
  const Memory memory;
  Bias bias;
  if constexpr (!kWantsBias) {
    const Sharer first{int(blockIdx.x / p.kv_heads), int(blockIdx.x % p.kv_heads) * p.group};
    visit_group(p, memory, first, kGrouped ? p.group : 1, bias);
  } else {
    static_assert(!kWantsBias || !kGrouped);
    const u32 plane = blockIdx.x % planes;
#pragma unroll 1
    for (u32 index = blockIdx.x / planes; index < sharers; index += gridDim.x / planes) {
      const u32 drawn = counters && thread_index() == 0 ? atomicAdd(counters + plane, 1) : 0;
      visit_group(p, memory, sharer_of(p, plane, index), 1, bias);
      if (!counters) continue;
      if (thread_index() == 0) memory.drawn() = drawn;
      __syncthreads();
      index = memory.drawn();
    }
    add_bias_gradient(p, sharer_of(p, plane, blockIdx.x / planes), bias);
  }
}

}  // namespace jaxflash::cuda::sm80
