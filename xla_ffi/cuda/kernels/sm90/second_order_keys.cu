// The change of dK and dV along a direction, on Hopper. It walks as backward_keys.cu does.
#include "sm90/key_gradients.cuh"
#include "sm90/second_order.cuh"

namespace jaxflash::cuda {

struct Shared {
  KeyMajorBuffers buffers;
  KeyMajorControl control;
};
static_assert(sizeof(Shared) <= kMaxSharedBytes && kKeyTile == 64 * kConsumers);

DEVICE void consume(const Params& p, const KeyMajor& plan, Shared& shared, int consumer) {
  KeyMajorControl& control = shared.control;
  KeyMajorBuffers& buffers = shared.buffers;
  u32 use = 0;
  control.for_each_work([&](const Work& work, u32 key_stage, int steps) {
    const int batch = uniform(work.batch);
    const Span reach = reach_of_tile<Side::kKey, kHasSegments>(p, batch, work.first_key + 64 * consumer, 64);
    const Span seen{uniform(reach.begin), uniform(reach.end)};
    const Stationary<KeyTile, false> keys(buffers.keys[key_stage], 64 * consumer);
    const Stationary<ValueTile, false> values(buffers.values[key_stage], 64 * consumer);
    float key_sums[kHeadWidth / 2] = {}, value_sums[kValueWidth / 2] = {};
#pragma unroll 1
    for (const u32 first_use = use; use != first_use + steps; ++use) {
      const u32 stage = control.query_ring.stage(use);
      control.query_ring.await_full(use);
      const QueryStep& queries = control.steps[stage];
      const int query = uniform(queries.start.first_query);
      if (query < seen.end && query + kQueryTile > seen.begin) {
        const auto weigh = [&](float (&dots)[kQueryTile / 2], u32(&weights)[kQueryTile / 4]) {
          Lines lines;  // found in each step, as no register is left to keep them
          find_lines(p, work, work.first_key + 64 * consumer, lines);
          const Step step = Step::start(p, lines, queries, buffers.bias[stage], batch, query, consumer);
          step.for_pairs(ColumnStat<0>(queries.lse), dots, step.prepare(dots),
                         [&](int i, Pair low, Pair high) { weights[i / 2] = pack<Element>(low.weight, high.weight); });
        };
        second_order_step<kWantsKey, kWantsValue>(
            p, keys, buffers.queries[stage], values, buffers.d_outs[stage], key_sums, value_sums, weigh,
            [&](int i) { return ColumnStat<0>(queries.delta)[i]; }, [] {});
        await_products<0>();
        if constexpr (kWantsKey) pin(key_sums);
        if constexpr (kWantsValue) pin(value_sums);
      }
      control.query_ring.release(use);
    }

    const Work done = control.release(key_stage);
    if constexpr (kWantsKey) KeyGradient<true>::finish(p, plan, done, consumer, key_sums);
    if constexpr (kWantsValue) KeyGradient<false>::finish(p, plan, done, consumer, value_sums);
  });
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void second_order_keys(const __grid_constant__ Params p,
                                                                            const __grid_constant__ KeyMajor plan) {
  Shared& shared = block_memory<Shared>();
  if (threadIdx.x == 0) shared.control.init();
  split_roles([&](int warp) { assist_key_major(p, plan, shared.buffers, shared.control, warp); },
              [&](int consumer) { consume(p, plan, shared, consumer); });
}

}  // namespace jaxflash::cuda
