// The gradients that belong to keys, on Hopper: dK and dV, and with kWantQuery the sums for dQ as well.
//
// Scores are computed transposed, so that the weights and their gradient feed the next products from registers.
#include "sm90/query_sums.cuh"

namespace jaxflash::cuda {

struct Shared {
  KeyMajorBuffers buffers;
  QuerySumBuffers sum_buffers;
  KeyMajorControl control;
  ScoreRing score_ring;
};
static_assert(sizeof(Shared) <= kMaxSharedBytes);

using Lines = Line<Side::kKey>[2];
using Kept = RowBits<kQueryTile>[2];

// A statistic of the two queries that values i and i + 1 belong to.
DEVICE float2 stat_pair(const float* stat, int i) { return *reinterpret_cast<const float2*>(stat + column_of(i)); }

// Turns dot products into the weights that multiply dO, and leaves in their place each one's factor in its gradient.
DEVICE void weigh(const Params& p, const Lines& lines, const QueryStep& step, int query, const BiasTile& bias_tile,
                  int consumer, const Kept& kept, float (&dots)[kQueryTile / 2], u32 (&weights)[kQueryTile / 4]) {
  const bool mixed = kHasMask && uniform(step.mixed);
  RowBits<kQueryTile> visible[2];
  if constexpr (kPlainScores) {
    hide<kQueryTile>(p, dots, lines, query, mixed);
  } else {
#pragma unroll
    for (int row = 0; row < 2; ++row) visible[row] = lines[row].visible<kQueryTile>(p, query, mixed);
  }
  u32 bias_pairs[4];
#pragma unroll
  for (int first = 0; first < kQueryTile / 2; first += 2) {
    const int row = row_of(first);
    const float2 lse = stat_pair(step.lse, first), max = kHasBias ? stat_pair(step.max, first) : float2{};
    float2 bias;
    if constexpr (kStagesBias) {
      if (first % 8 == 0) bias_tile.read_transposed(bias_pairs, first / 8, consumer);
      bias = unpack<BiasElement>(bias_pairs[first / 2 % 4]);
    } else {
      bias = {lines[row].bias(p, query + column_of(first)), lines[row].bias(p, query + column_of(first + 1))};
    }
    float dropped[2];
#pragma unroll
    for (int i = first; i < first + 2; ++i) {
      const Score score = lines[row].score(p, dots[i], query + column_of(i), i == first ? bias.x : bias.y);
      const RowStats stats = i == first ? RowStats{lse.x, 0, max.x} : RowStats{lse.y, 0, max.y};
      const float weight = kPlainScores || visible[row][rank_of(i)] ? stats.weight(p, score.value) : 0;
      dropped[i % 2] = kept[row][rank_of(i)] ? weight : 0;
      dots[i] = weight * score.slope * (kPlainScale ? 1 : lines[row].scale);
    }
    weights[first / 2] = pack<Element>(dropped[0], dropped[1]);
  }
}

DEVICE void differentiate(const Params& p, const QueryStep& step, const Kept& kept,
                          const float (&factors)[kQueryTile / 2], const float (&d_weights)[kQueryTile / 2],
                          u32 (&d_dots)[kQueryTile / 4]) {
  const auto d_dot = [&](int i, float delta) {
    const float through_dropout = kept[row_of(i)][rank_of(i)] ? d_weights[i] * p.keep_scale : 0;
    return factors[i] * ((kHasDropout ? through_dropout : d_weights[i]) - delta);
  };
#pragma unroll
  for (int i = 0; i < kQueryTile / 2; i += 2) {
    const float2 delta = stat_pair(step.delta, i);
    d_dots[i / 2] = pack<Element>(d_dot(i, delta.x), d_dot(i + 1, delta.y));
  }
}

// Stores dK or dV, or adds it to `sums` where several blocks share these keys.
template <int kSize, int N>
DEVICE void store_gradient(const Params& p, const KeyMajor& plan, const Work& work, int consumer, void* gradient,
                           float* sums, const float (&values)[N], float scale) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int key = work.first_key + 64 * consumer + 16 * warp_in_warpgroup() + fragment_row(row);
    const i64 batch = (plan.slots > 1 ? i64(work.split) * p.batch : 0) + work.batch;
    const i64 at = ((batch * p.keys + key) * p.kv_heads + work.kv_head) * kSize;
    if (!sums) {
      store_row<kSize>(key < p.keys ? static_cast<Element*>(gradient) + at : nullptr, values, row, scale);
    } else if (key < p.keys && work.steps > 0) {
#pragma unroll
      for (int i = 2 * row; i < kSize / 2; i += 4)
        atomic_add(sums + at + column_of(i), values[i] * scale, values[i + 1] * scale);
    }
  }
}

DEVICE void consume(const Params& p, const KeyMajor& plan, Shared& shared, int consumer) {
  KeyMajorBuffers& buffers = shared.buffers;
  KeyMajorControl& control = shared.control;
  const QuerySums query_sums{shared.sum_buffers, shared.score_ring, consumer};
  u32 use = 0;
#pragma unroll 1
  for (u32 item = 0;; ++item) {
    const u32 key_stage = control.key_ring.stage(item);
    control.key_ring.await_full(item);
    const Work& work = control.work[key_stage];
    const int steps = uniform(work.steps), batch = uniform(work.batch), first_key = work.first_key + 64 * consumer;
    if (steps < 0) break;

    Lines lines;
#pragma unroll
    for (int row = 0; row < 2; ++row)
      lines[row].set_token(p, batch, first_key + 16 * warp_in_warpgroup() + fragment_row(row));
    Span own{};
    if constexpr (!kWantQuery) {
      own = reach_of_tile<Side::kKey, kHasSegments>(p, batch, first_key, 64);
      own = {uniform(own.begin), uniform(own.end)};
    }
    const KeyTile& key_tile = buffers.keys[key_stage];
    Stationary<KeyTile, (kRowsInRegisters > 0)> keys(key_tile, 64 * consumer);
    Stationary<ValueTile, (kRowsInRegisters > 1 && kWantKey)> values(buffers.values[key_stage], 64 * consumer);
    const auto keep_alive = [&] { keys.keep_alive(plan.zero), values.keep_alive(plan.zero); };
    float d_key[kHeadWidth / 2] = {}, d_value[kValueWidth / 2] = {};
    float* previous_sums = nullptr;

#pragma unroll 1
    for (const u32 first_use = use; use != first_use + steps; ++use) {
      const u32 stage = control.query_ring.stage(use);
      const QueryStep& step = control.steps[stage];
      control.query_ring.await_full(use);
      if constexpr (!kWantQuery) {
        const int query = uniform(step.first_query);
        if (query >= own.end || query + kQueryTile <= own.begin) {
          control.query_ring.release(use);
          continue;
        }
      }

      float dots[kQueryTile / 2], d_weights[kQueryTile / 2];
      u32 weights[kQueryTile / 4], d_dots[kQueryTile / 4];
      begin_products();
      keys.times_transpose(dots, buffers.queries[stage]);
      commit_products();
      if constexpr (kWantKey) {
        values.times_transpose(d_weights, buffers.d_outs[stage]);
        commit_products();
      }
      const int query = uniform(step.first_query), head = uniform(step.head);
      lines[0].set_head(p, batch, head);
      lines[1].set_head(p, batch, head);
      const Kept kept = {lines[0].kept<kQueryTile>(p, query), lines[1].kept<kQueryTile>(p, query)};
      await_products<kWantKey>(dots);
      weigh(p, lines, step, query, buffers.bias[stage], consumer, kept, dots, weights);
      if constexpr (kWantValue) {
        begin_products(weights, d_value);
        multiply_add(d_value, weights, buffers.d_outs[stage]);
        commit_products();
      }
      if constexpr (kWantKey) {
        await_products<kWantValue>(d_weights);
        differentiate(p, step, kept, dots, d_weights, d_dots);
        if constexpr (kWantQuery) query_sums.write(use, d_dots);
        begin_products(d_dots, d_key);
        multiply_add(d_key, d_dots, buffers.queries[stage]);
        commit_products();
      }

      if constexpr (kWantQuery) query_sums.publish(use);
      if (kWantQuery && use != first_use && query_sums.has_piece(use - 1)) {
        float piece[32];
        query_sums.multiply(use - 1, key_tile, piece);
        keep_alive();
        await_products<1>();
        control.query_ring.release(use);
        await_products<0>(piece);
        query_sums.add(use - 1, previous_sums, piece);
      } else {
        keep_alive();
        await_products<0>();
        control.query_ring.release(use);
      }
      if constexpr (kWantKey) pin(d_key);
      if constexpr (kWantValue) pin(d_value);
      if constexpr (kWantQuery) previous_sums = query_sums_at(p, plan.d_query_sums, batch, head, query);
    }

    if (kWantQuery && steps > 0 && query_sums.has_piece(use - 1)) {
      float piece[32];
      query_sums.multiply(use - 1, key_tile, piece);
      await_products<0>(piece);
      query_sums.add(use - 1, previous_sums, piece);
    }
    const Work done = work;
    __syncwarp();
    control.key_ring.release(item);
    if constexpr (kWantKey)
      store_gradient<kHeadSize>(p, plan, done, consumer, p.d_key, plan.d_key_sums, d_key, kPlainScale ? p.scale : 1);
    if constexpr (kWantValue)
      store_gradient<kValueSize>(p, plan, done, consumer, p.d_value, plan.d_value_sums, d_value, p.keep_scale);
  }
  await_store_reads();
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void backward_keys(const __grid_constant__ Params p,
                                                                        const __grid_constant__ KeyMajor plan) {
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) {
    shared->control.init();
    if constexpr (kWantQuery) init_score_ring(shared->score_ring);
  }
  split_roles(
      [&](int warp) {
        if (warp == 0) return produce_key_major(p, plan, shared->buffers, shared->control);
        // The other three warps would be idle, which makes the sinks' gradient free.
        if (!p.d_sinks && !p.d_scales) return;
#pragma unroll 1
        for (u32 head = (warp - 1) * gridDim.x + blockIdx.x; head < p.batch * p.heads; head += 3 * gridDim.x)
          sum_head_gradients<1>(p, head);
      },
      [&](int consumer) { consume(p, plan, *shared, consumer); });
}

// Rounds the sums that several blocks added up into dK or dV, eight elements to a thread.
extern "C" __global__ __launch_bounds__(256) void finish_keys(const float4* sums, int slots, uint4* gradient,
                                                              i64 vectors) {
  const i64 vector = i64(blockIdx.x) * 256 + threadIdx.x;
  if (vector >= vectors) return;
  float4 halves[2] = {};
  for (int slot = 0; slot < slots; ++slot) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 a = halves[half], b = sums[2 * (slot * vectors + vector) + half];
      halves[half] = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    }
  }
  gradient[vector] = {pack<Element>(halves[0].x, halves[0].y), pack<Element>(halves[0].z, halves[0].w),
                      pack<Element>(halves[1].x, halves[1].y), pack<Element>(halves[1].z, halves[1].w)};
}

}  // namespace jaxflash::cuda
