// The gradients that belong to keys, on Hopper: dK and dV, and with kWantQuery the sums for dQ as well.
// Each consumer has 64 keys of its own.
#include "sm90/key_gradients.cuh"
#include "sm90/query_sums.cuh"

namespace jaxflash::cuda {

struct Shared {
  KeyMajorBuffers buffers;
  QuerySumBuffers sum_buffers;
  KeyMajorControl control;
  Ring<2> score_ring;

  DEVICE QuerySums query_sums() { return {sum_buffers, score_ring}; }
};
static_assert(sizeof(Shared) <= kMaxSharedBytes && kKeyTile == 64 * kConsumers);

// `lean_step` needs fewer registers than `step`, and is faster for narrow heads.
inline constexpr bool kWide = kHeadWidth + kValueWidth > 128;
inline constexpr bool kLean = kSpareRegisters && kWantKey && (kWantQuery || !kWide);

// Where registers are scarcest, the lines are not kept: the steps that need them find them again.
inline constexpr bool kCrowded = kHeadWidth + kValueWidth > 192;
inline constexpr bool kRefindsLines = kCrowded && kPlainScores && !kHasDropout && (kLean || kHasSegments || kHasMask);

// The queries that all of a warp's keys see.
DEVICE Span seen_by_all(const Lines& lines) {
  const Reach &a = lines[0].reach, &b = lines[1].reach;
  return {__reduce_max_sync(kAllLanes, max(a.span.begin, b.span.begin)),
          __reduce_min_sync(kAllLanes, a.holes || b.holes ? 0 : min(a.span.end, b.span.end))};
}

// One consumer's 64 keys, and their gradients so far.
struct OwnKeys {
  const Params& p;
  Shared& shared;
  const Work& work;
  const int consumer, batch;
  Stationary<KeyTile, (kRowsInRegisters > 0)> keys;
  Stationary<ValueTile, (kRowsInRegisters > 1 && kWantKey)> values;
  Lines lines;
  Span open;
  float d_key[kHeadWidth / 2] = {}, d_value[kValueWidth / 2] = {};

  DEVICE OwnKeys(const Params& p, Shared& shared, const Work& work, u32 key_stage, int consumer)
      : p(p),
        shared(shared),
        work(work),
        consumer(consumer),
        batch(uniform(work.batch)),
        keys(shared.buffers.keys[key_stage], 64 * consumer),
        values(shared.buffers.values[key_stage], 64 * consumer) {
    find_lines(p, work, first_key(), lines);
    if constexpr (kRefindsLines) open = seen_by_all(lines);
  }

  DEVICE int first_key() const { return work.first_key + 64 * consumer; }

  // Both steps leave their last products in flight.
  DEVICE void step(u32 use, u32 stage, int query) {
    const QueryStep& step = shared.control.steps[stage];
    Kept kept;
    start_step(p, batch, step.head, query, lines, kept);
    float dots[kQueryTile / 2], d_weights[kQueryTile / 2];
    u32 weights[kQueryTile / 4], d_dots[kQueryTile / 4];
    begin_products();
    keys.times_transpose(dots, shared.buffers.queries[stage]);
    commit_products();
    if constexpr (kWantKey) {
      values.times_transpose(d_weights, shared.buffers.d_outs[stage]);
      commit_products();
    }
    query = prepare_lines(step, query);
    const EarlyStat lses(step.lse);
    await_products<kWantKey>(dots);
    weigh(p, lines, step, lses, query, shared.buffers.bias[stage], consumer, kept, dots, weights);
    const EarlyStat deltas(step.delta);
    add_to_values(stage, weights);
    if constexpr (kWantKey) {
      await_products<kWantValue>(d_weights);
      differentiate(p, deltas, kept, dots, d_weights, d_dots);
      add_to_keys(use, stage, d_dots);
    }
  }

  // S and dP share an accumulator, and the weights are rounded only once dP has become dS.
  DEVICE void lean_step(u32 use, u32 stage, int query, const Turns<kLean>& turns) {
    const QueryStep& step = shared.control.steps[stage];
    float product[kQueryTile / 2], weights[kQueryTile / 2];
    begin_products();
    keys.times_transpose(product, shared.buffers.queries[stage]);
    commit_products();
    query = prepare_lines(step, query);
    const EarlyStat lses(step.lse);
    await_products<0>(product);
    hide<kQueryTile>(p, product, lines, query, false);
#pragma unroll
    for (int i = 0; i < kQueryTile / 2; ++i)
      weights[i] = RowStats{i % 2 ? lses[i].y : lses[i].x}.exponent(p, product[i]);

    begin_products(weights, product);
    values.times_transpose(product, shared.buffers.d_outs[stage]);
    commit_products();
    pin(weights);
#pragma unroll
    for (int i = 0; i < kQueryTile / 2; ++i) weights[i] = fast_exp2(weights[i]);
    pin(weights);
    const ColumnStat<kCrowded ? 3 : kQueryTile / 8> deltas(step.delta);
    await_products<0>(product, weights);

    u32 rounded_weights[kQueryTile / 4], d_dots[kQueryTile / 4];
    differentiate(p, deltas, {RowBits<kQueryTile>::all(), RowBits<kQueryTile>::all()}, weights, product, d_dots);
#pragma unroll
    for (int i = 0; i < kQueryTile / 2; i += 2) rounded_weights[i / 2] = pack<Element>(weights[i], weights[i + 1]);
    turns.take();
    pin(d_dots), pin(d_key);
    add_to_values(stage, rounded_weights);
    add_to_keys(use, stage, d_dots);
    turns.hand_on();
  }

 private:
  // Returns `query` in a uniform register. This comes late, so that the first product does not wait for its load.
  DEVICE int prepare_lines(const QueryStep& step, int query) {
    query = uniform(query);
    if constexpr (kRefindsLines) {
      lines[0] = lines[1] = {.reach = {open}};
      if (query < open.begin || query + kQueryTile > open.end || (kHasMask && uniform(step.mixed))) {
        find_lines(p, work, first_key(), lines);
        lines[0].set_head(p, batch, step.head), lines[1].set_head(p, batch, step.head);
      }
    }
    return query;
  }

  DEVICE void add_to_values(u32 stage, u32 (&weights)[kQueryTile / 4]) {
    if constexpr (kWantValue) {
      begin_products(weights, d_value);
      multiply_add(d_value, weights, shared.buffers.d_outs[stage]);
      commit_products();
    }
  }

  DEVICE void add_to_keys(u32 use, u32 stage, u32 (&d_dots)[kQueryTile / 4]) {
    if constexpr (kWantQuery) shared.query_sums().write(use, consumer, d_dots);
    begin_products(d_dots, d_key);
    multiply_add(d_key, d_dots, shared.buffers.queries[stage]);
    commit_products();
  }
};

DEVICE void consume(const Params& p, const KeyMajor& plan, Shared& shared, int consumer) {
  KeyMajorControl& control = shared.control;
  const Turns<kLean> turns{consumer};
  turns.start();
  u32 use = 0;
  control.for_each_work([&](const Work& work, u32 key_stage, int steps) {
    Span seen{};  // the adder needs every step of both consumers
    if constexpr (!kWantQuery) {
      seen = reach_of_tile<Side::kKey, kHasSegments>(p, uniform(work.batch), work.first_key + 64 * consumer, 64);
      seen = {uniform(seen.begin), uniform(seen.end)};
    }
    OwnKeys own(p, shared, work, key_stage, consumer);
#pragma unroll 1
    for (const u32 first_use = use; use != first_use + steps; ++use) {
      const u32 stage = control.query_ring.stage(use);
      control.query_ring.await_full(use);
      const int query = control.steps[stage].first_query;
      if (!kWantQuery && uniform(query >= seen.end || query + kQueryTile <= seen.begin)) {
        turns.pass();
        control.query_ring.release(use);
        continue;
      }
      if constexpr (kLean) {
        own.lean_step(use, stage, query, turns);
      } else {
        own.step(use, stage, query);
      }
      if constexpr (kWantQuery) shared.query_sums().publish(use);
      own.keys.keep_alive(plan.zero), own.values.keep_alive(plan.zero);
      await_products<0>();
      control.query_ring.release(use);
      if constexpr (kWantKey) pin(own.d_key);
      if constexpr (kWantValue) pin(own.d_value);
    }

    const Work done = control.release(key_stage);
    if constexpr (kWantKey) store_keys(p, plan, done, done.first_key + 64 * consumer, own.d_key);
    if constexpr (kWantValue) store_values(p, plan, done, done.first_key + 64 * consumer, own.d_value);
  });
}

DEVICE void add_to_queries(const KeyMajor& plan, Shared& shared) {
  if constexpr (kWantQuery) {
    u32 use = 0;
    shared.control.for_each_work([&](const Work&, u32 key_stage, int steps) {
#pragma unroll 1
      for (const u32 first_use = use; use != first_use + steps; ++use)
        shared.query_sums().add(plan, shared.control, use, shared.buffers.keys[key_stage]);
      shared.control.release(key_stage);
    });
    await_store_reads();
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void backward_keys(const __grid_constant__ Params p,
                                                                        const __grid_constant__ KeyMajor plan) {
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) {
    shared->control.init();
    if constexpr (kWantQuery) shared->query_sums().init();
  }
  split_roles([&](int warp) { assist_key_major(p, plan, shared->buffers, shared->control, warp); },
              [&](int consumer) { consume(p, plan, *shared, consumer); }, [&] { add_to_queries(plan, *shared); });
}

}  // namespace jaxflash::cuda
