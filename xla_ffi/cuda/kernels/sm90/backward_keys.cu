// The gradients that belong to keys, on Hopper: dK and dV, and with kWantsQuery the sums for dQ as well.
// Each consumer has 64 keys of its own.
#include "functions/captured_sums.cuh"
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

// Where registers are scarcest, the lines are not kept: the steps that need them find them again.
inline constexpr bool kCrowded = kHeadWidth + kValueWidth > 192;
inline constexpr bool kScoresNeedLines = !kScoresHaveUnit || kHasAlibi || kHasDropout;
inline constexpr bool kRefindsLines = kCrowded && (kLean || (!kScoresNeedLines && (kHasSegments || kHasMask)));
static_assert(kWantsKey || !kLean);
static_assert(!kWantsCaptured || (kLean && kFactoredScores));

// One consumer's 64 keys, and their gradients so far.
struct OwnKeys {
  const Params& p;
  Shared& shared;
  const Work& work;
  const int consumer, batch;
  Stationary<KeyTile, (kRowsInRegisters > 0)> keys;
  Stationary<ValueTile, (kRowsInRegisters > 1 && kWantsKey)> values;
  Lines lines;
  Span open;
  OpenSums open_sums;
  float d_key[kHeadWidth / 2] = {}, d_value[kValueWidth / 2] = {};
  float product[kQueryTile / 2];  // of the lean steps, and of dQ where the consumers sum it

  DEVICE OwnKeys(const Params& p, Shared& shared, const Work& work, u32 key_stage, int consumer)
      : p(p),
        shared(shared),
        work(work),
        consumer(consumer),
        batch(uniform(work.batch)),
        keys(shared.buffers.keys[key_stage], 64 * consumer),
        values(shared.buffers.values[key_stage], 64 * consumer) {
    find_lines(p, work, first_key(), lines);
    if constexpr (kRefindsLines && !kScoresNeedLines) open = seen_by_all(lines);
  }

  DEVICE int first_key() const { return work.first_key + 64 * consumer; }

  // Both steps leave their last products in flight.
  DEVICE void step(u32 use, u32 stage, StepStart first) {
    float dots[kQueryTile / 2], d_weights[kQueryTile / 2];
    u32 weights[kQueryTile / 4], d_dots[kQueryTile / 4];
    begin_products();
    keys.times_transpose(dots, shared.buffers.queries[stage]);
    commit_products();
    if constexpr (kWantsKey) {
      values.times_transpose(d_weights, shared.buffers.d_outs[stage]);
      commit_products();
    }
    const Step step = start(stage, first);
    const EarlyStat lses(step.queries.lse);
    await_products<kWantsKey>(dots);
    step.weigh(lses, dots, weights);
    const EarlyStat deltas(step.queries.delta);
    add_to_values(stage, weights);
    if constexpr (kWantsKey) {
      await_products<kWantsValue>(d_weights);
      step.differentiate(deltas, dots, d_weights, d_dots);
      add_to_keys(use, stage, d_dots);
    }
  }

  // S and dP share an accumulator, and the weights are rounded only once dP has become dS. That takes fewer registers,
  // and is faster for narrow heads. It needs every score's slope to be one.
  DEVICE void lean_step(u32 use, u32 stage, StepStart first, const Turns<kTakeTurns>& turns) {
    float weights[kQueryTile / 2];
    begin_products();
    keys.times_transpose(product, shared.buffers.queries[stage]);
    commit_products();
    const Step step = start(stage, first);
    const ColumnStat<!kCrowded ? kQueryTile / 8 : kHasAlibi ? 0 : kHasSegments ? 6 : 8> lses(step.queries.lse);
    await_products<0>(product);
    step.prepare(product);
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
    const ColumnStat<!kCrowded ? kQueryTile / 8 : 2> deltas(step.queries.delta);
    await_products<0>(product, weights);
    if constexpr (kConsumersAdd) __syncwarp();  // without it, ptxas 13.5 spills a weight

    u32 rounded_weights[kQueryTile / 4], d_dots[kQueryTile / 4];
    step.differentiate(deltas, weights, product, d_dots);
    FragmentSums<kQueryTile, Side::kKey> captured(p, open_sums, lines, step.first);
#pragma unroll
    for (int i = 0; kWantsCaptured && i < kQueryTile / 2; ++i)
      captured.add(i, weights[i] * weight_excess(p, product[i], step.kept[i], i % 2 ? deltas[i].y : deltas[i].x));
#pragma unroll
    for (int i = 0; i < kQueryTile / 2; i += 2)
      rounded_weights[i / 2] = step.round_weights(i, weights[i], weights[i + 1]);
    turns.take();
    pin(d_dots), pin(d_key);
    add_to_values(stage, rounded_weights);
    add_to_keys(use, stage, d_dots);
    turns.hand_on();
    captured.finish();
  }

  // As lean, for any score: each pair's weight and factor wait for dP rounded, in the room of one number.
  DEVICE void packed_step(u32 use, u32 stage, StepStart first, const Turns<kTakeTurns>& turns) {
    float factors[kQueryTile / 2];
    u32 weights[kQueryTile / 4], d_dots[kQueryTile / 4];
    begin_products();
    keys.times_transpose(product, shared.buffers.queries[stage]);
    commit_products();
    const Step step = start(stage, first);
    const ColumnStat<kCrowded && kHasSegments ? 0 : kQueryTile / 8> lses(step.queries.lse);
    await_products<0>(product);
    step.for_pairs(lses, product, step.prepare(product), [&](int i, Pair low, Pair high) {
      weights[i / 2] = step.round_weights(i, low.weight, high.weight);
      d_dots[i / 2] = pack<Element>(low.factor(lines[row_of(i)]), high.factor(lines[row_of(i)]));
    });

    turns.take();
    begin_products(d_dots, weights, product);
    values.times_transpose(product, shared.buffers.d_outs[stage]);
    commit_products();
    add_to_values(stage, weights);
    turns.hand_on();
    const ColumnStat<kCrowded ? 2 : kQueryTile / 8> deltas(step.queries.delta);
    await_products<kWantsValue>(product, d_dots);
#pragma unroll
    for (int i = 0; i < kQueryTile / 2; i += 2) {
      const float2 pair = unpack<Element>(d_dots[i / 2]);
      factors[i] = pair.x, factors[i + 1] = pair.y;
    }
    step.differentiate(deltas, factors, product, d_dots);
    add_to_keys(use, stage, d_dots);
  }

  DEVICE void start_queries(u32 use, bool exists = true) {
    if constexpr (kConsumersAdd) shared.query_sums().start_share(product, use, keys.tile, consumer, exists);
  }

  DEVICE void finish_queries(const KeyMajor& plan, u32 use) {
    if constexpr (kConsumersAdd)
      shared.query_sums().finish_share(plan, shared.control, product, use, keys.tile, consumer);
  }

 private:
  // The first query goes into a uniform register this late so that the first product does not wait for its load.
  DEVICE Step start(u32 stage, StepStart first) {
    const QueryStep& queries = shared.control.steps[stage];
    const int query = uniform(first.first_query);
    const bool mixed = kHasMask && uniform(first.mixed());
    if constexpr (kRefindsLines && !kScoresNeedLines) lines[0] = lines[1] = {.reach = {open}};
    if (!kRefindsLines || kScoresNeedLines || query < open.begin || query + kQueryTile > open.end || mixed) {
      if constexpr (kRefindsLines) find_lines(p, work, first_key(), lines);
      lines[0].set_head(p, batch, queries.head), lines[1].set_head(p, batch, queries.head);
    }
    return {p, lines, queries, shared.buffers.bias[stage], batch, query, consumer, first.is_marked(), mixed};
  }

  DEVICE void add_to_values(u32 stage, u32 (&weights)[kQueryTile / 4]) {
    if constexpr (kWantsValue) {
      begin_products(weights, d_value);
      multiply_add(d_value, weights, shared.buffers.d_outs[stage]);
      commit_products();
    }
  }

  DEVICE void add_to_keys(u32 use, u32 stage, u32 (&d_dots)[kQueryTile / 4]) {
    if constexpr (kWantsQuery) shared.query_sums().write(use, consumer, d_dots);
    begin_products(d_dots, d_key);
    multiply_add(d_key, d_dots, shared.buffers.queries[stage]);
    commit_products();
  }
};

DEVICE void consume(const Params& p, const KeyMajor& plan, Shared& shared, int consumer) {
  KeyMajorControl& control = shared.control;
  const Turns<kTakeTurns> turns{consumer};
  turns.start();
  u32 use = 0;
  control.for_each_work([&](const Work& work, u32 key_stage, int steps) {
    Span seen{};  // dQ needs every step of both consumers
    if constexpr (!kWantsQuery) {
      seen = reach_of_tile<Side::kKey, kHasSegments>(p, uniform(work.batch), work.first_key + 64 * consumer, 64);
      seen = {uniform(seen.begin), uniform(seen.end)};
    }
    OwnKeys own(p, shared, work, key_stage, consumer);
#pragma unroll 1
    for (const u32 first_use = use; use != first_use + steps; ++use) {
      const u32 stage = control.query_ring.stage(use);
      control.query_ring.await_full(use);
      const StepStart first = control.steps[stage].start;
      const int query = first.first_query;
      if (!kWantsQuery && uniform(query >= seen.end || query + kQueryTile <= seen.begin)) {
        turns.pass();
        control.query_ring.release(use);
        continue;
      }
      if constexpr (kLean && kFactoredScores && !kHasSoftcap) {
        own.lean_step(use, stage, first, turns);
      } else if constexpr (kLean) {
        own.packed_step(use, stage, first, turns);
      } else {
        own.step(use, stage, first);
      }
      if constexpr (kWantsQuery) shared.query_sums().publish(use);
      own.start_queries(use - 1, use != first_use);
      own.keys.keep_alive(plan.zero), own.values.keep_alive(plan.zero);
      await_products<kConsumersAdd>();
      control.query_ring.release(use);
      if constexpr (kConsumersAdd) await_products<0>(own.product);
      if constexpr (kWantsKey) pin(own.d_key);
      if constexpr (kWantsValue) pin(own.d_value);
      if (use != first_use) own.finish_queries(plan, use - 1);
      if constexpr (kConsumersAdd) __syncwarp();
    }
    if (steps > 0) own.start_queries(use - 1), own.finish_queries(plan, use - 1);

    own.open_sums.close_all(p);
    const Work done = control.release(key_stage);
    if constexpr (kWantsKey) KeyGradient<true>::finish(p, plan, done, consumer, own.d_key);
    if constexpr (kWantsValue) KeyGradient<false>::finish(p, plan, done, consumer, own.d_value);
  });
  if constexpr (kConsumersAdd) await_store_reads();
}

DEVICE void add_to_queries(const KeyMajor& plan, Shared& shared) {
  if constexpr (kHasAdder) {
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
  Shared& shared = block_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.control.init();
    if constexpr (kWantsQuery) shared.query_sums().init();
  }
  split_roles([&](int warp) { assist_key_major(p, plan, shared.buffers, shared.control, warp); },
              [&](int consumer) { consume(p, plan, shared, consumer); }, [&] { add_to_queries(plan, shared); });
}

}  // namespace jaxflash::cuda
