// The gradients that belong to keys, on Hopper: dK and dV, and with kWantQuery the sums for dQ as well.
// Each consumer has 64 keys of its own.
#include "sm90/key_gradients.cuh"
#include "sm90/query_sums.cuh"

namespace jaxflash::cuda {

struct Shared {
  KeyMajorBuffers buffers;
  QuerySumBuffers sum_buffers;
  KeyMajorControl control;
  ScoreRing score_ring;
};
static_assert(sizeof(Shared) <= kMaxSharedBytes && kKeyTile == 64 * kConsumers);

// Wide heads leave no registers to keep segmented lines in, so the steps that need them find them again.
inline constexpr bool kRefindsLines = kSpareRegisters && kHasSegments && kHeadWidth + kValueWidth > 192;

// The queries that all of a warp's keys see.
DEVICE Span seen_by_all(const Lines& lines) {
  const Reach &a = lines[0].reach, &b = lines[1].reach;
  return {__reduce_max_sync(kAllLanes, max(a.span.begin, b.span.begin)),
          __reduce_min_sync(kAllLanes, a.holes || b.holes ? 0 : min(a.span.end, b.span.end))};
}

DEVICE void consume(const Params& p, const KeyMajor& plan, Shared& shared, int consumer) {
  KeyMajorBuffers& buffers = shared.buffers;
  KeyMajorControl& control = shared.control;
  u32 use = 0;
#pragma unroll 1
  for (u32 item = 0;; ++item) {
    const u32 key_stage = control.key_ring.stage(item);
    control.key_ring.await_full(item);
    const Work& work = control.work[key_stage];
    const int steps = uniform(work.steps), batch = uniform(work.batch), first_key = work.first_key + 64 * consumer;
    if (steps < 0) break;

    Lines lines;
    find_lines(p, work, first_key, lines);
    const Span open = kRefindsLines ? seen_by_all(lines) : Span{};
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
    QuerySums query_sums{p, plan, shared.sum_buffers, shared.score_ring, key_tile, consumer};

#pragma unroll 1
    for (const u32 first_use = use; use != first_use + steps; ++use) {
      const u32 stage = control.query_ring.stage(use);
      const QueryStep& step = control.steps[stage];
      control.query_ring.await_full(use);
      int query = step.first_query, head = step.head;
      if (!kWantQuery && uniform(query >= own.end || query + kQueryTile <= own.begin)) {
        control.query_ring.release(use);
        continue;
      }
      Kept kept;
      start_step(p, batch, head, query, lines, kept);

      float dots[kQueryTile / 2], d_weights[kQueryTile / 2];
      u32 weights[kQueryTile / 4], d_dots[kQueryTile / 4];
      begin_products();
      keys.times_transpose(dots, buffers.queries[stage]);
      commit_products();
      if constexpr (kAddsLate) query_sums.add_piece();
      if constexpr (kWantKey) {
        if constexpr (kAddsLate) begin_products();
        values.times_transpose(d_weights, buffers.d_outs[stage]);
        commit_products();
      }
      query = uniform(query), head = uniform(head);  // only now, so that the products do not wait for their load
      if constexpr (kRefindsLines) {
        lines[0] = lines[1] = {.reach = {open}};
        if (query < open.begin || query + kQueryTile > open.end)
          find_lines(p, work, work.first_key + 64 * consumer, lines);
      }
      const EarlyStat lses(step.lse);
      await_products<kWantKey>(dots);
      weigh(p, lines, step, lses, query, buffers.bias[stage], consumer, kept, dots, weights);
      const EarlyStat deltas(step.delta);
      if constexpr (kWantValue) {
        begin_products(weights, d_value);
        multiply_add(d_value, weights, buffers.d_outs[stage]);
        commit_products();
      }
      if constexpr (kWantKey) {
        await_products<kWantValue>(d_weights);
        differentiate(p, deltas, kept, dots, d_weights, d_dots);
        if constexpr (kWantQuery) query_sums.write(use, d_dots);
        begin_products(d_dots, d_key);
        multiply_add(d_key, d_dots, buffers.queries[stage]);
        commit_products();
      }

      if constexpr (kWantQuery) query_sums.publish(use);
      if (kWantQuery && (kAddsLate || (use != first_use && query_sums.has_piece(use - 1)))) {
        query_sums.start_piece(use - 1);
        keep_alive();
        await_products<1>();
        control.query_ring.release(use);
        query_sums.finish_piece(use - 1);
        if constexpr (!kAddsLate) query_sums.add_piece();
      } else {
        keep_alive();
        await_products<0>();
        control.query_ring.release(use);
      }
      if constexpr (kWantKey) pin(d_key);
      if constexpr (kWantValue) pin(d_value);
      if constexpr (kWantQuery) query_sums.note_step(batch, head, query);
    }

    if constexpr (kWantQuery) {
      if constexpr (kAddsLate) query_sums.add_piece();
      if (steps > 0 && query_sums.has_piece(use - 1)) {
        query_sums.start_piece(use - 1);
        query_sums.finish_piece(use - 1);
        query_sums.add_piece();
      }
    }
    const Work done = work;
    __syncwarp();
    control.key_ring.release(item);
    if constexpr (kWantKey) store_keys(p, plan, done, first_key, d_key);
    if constexpr (kWantValue) store_values(p, plan, done, first_key, d_value);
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
  split_roles([&](int warp) { assist_key_major(p, plan, shared->buffers, shared->control, warp); },
              [&](int consumer) { consume(p, plan, *shared, consumer); });
}

}  // namespace jaxflash::cuda
