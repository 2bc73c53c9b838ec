// dK and dV on Hopper for heads too wide for one thread to sum both.
//
// The two consumers share 64 keys. The first finds the weights and sums dV. It hands the weights to the second, which
// finds their gradient and sums dK. Heads above 256 take one launch for each slice of their columns.
#include "sm90/key_gradients.cuh"

namespace jaxflash::cuda {

struct Shared {
  KeyMajorBuffers buffers;
  float4 factors[2][kQueryTile / 8][128];  // in the layout of the registers
  KeyMajorControl control;
  Ring<2> factor_ring;
};
static_assert(sizeof(Shared) <= kMaxSharedBytes && kKeyTile == 64 && kConsumerGroups == 2);

struct StepView {
  u32 use, stage, key_stage;
  int batch, slice;
  Lines& lines;

  DEVICE Step start(const Params& p, Shared& shared) const {
    const QueryStep& queries = shared.control.steps[stage];
    return Step::start(p, lines, queries, shared.buffers.bias[stage], batch, queries.start.first_query, 0);
  }
};

DEVICE void add_to_values(const Params& p, Shared& shared, const StepView& view, KeyGradient<false>::Values& d_value) {
  KeyMajorBuffers& buffers = shared.buffers;
  float dots[kQueryTile / 2];
  u32 weights[kQueryTile / 4];
  const EarlyStat lses(shared.control.steps[view.stage].lse);
  begin_products();
  multiply_by_transpose(dots, buffers.keys[view.key_stage], 0, buffers.queries[view.stage]);
  commit_products();
  const Step step = view.start(p, shared);
  await_products<0>(dots);
  step.weigh(lses, dots, weights);
  if constexpr (kWantsKey) {
    auto& factors = shared.factors[shared.factor_ring.stage(view.use)];
    shared.factor_ring.await_empty(view.use);
#pragma unroll
    for (int i = 0; i < kQueryTile / 2; i += 4)
      factors[i / 4][threadIdx.x % 128] = {dots[i], dots[i + 1], dots[i + 2], dots[i + 3]};
    __syncwarp();
    if (elected()) shared.factor_ring.filled(view.use).arrive();
  }
  if constexpr (kWantsValue) {
    begin_products(weights, d_value);
    multiply_add(d_value, weights, buffers.d_outs[view.stage].slice(view.slice));
    commit_products();
    await_products<0>(d_value);
  }
}

DEVICE void add_to_keys(const Params& p, Shared& shared, const StepView& view, KeyGradient<true>::Values& d_key) {
  KeyMajorBuffers& buffers = shared.buffers;
  float d_weights[kQueryTile / 2], factors[kQueryTile / 2];
  u32 d_dots[kQueryTile / 4];
  const EarlyStat deltas(shared.control.steps[view.stage].delta);
  begin_products();
  multiply_by_transpose(d_weights, buffers.values[view.key_stage], 0, buffers.d_outs[view.stage]);
  commit_products();
  const Step step = view.start(p, shared);
  shared.factor_ring.await_full(view.use);
#pragma unroll
  for (int i = 0; i < kQueryTile / 2; i += 4) {
    const float4 four = shared.factors[shared.factor_ring.stage(view.use)][i / 4][threadIdx.x % 128];
    factors[i] = four.x, factors[i + 1] = four.y, factors[i + 2] = four.z, factors[i + 3] = four.w;
  }
  await_products<0>(d_weights);
  step.differentiate(deltas, factors, d_weights, d_dots);
  begin_products(d_dots, d_key);
  multiply_add(d_key, d_dots, buffers.queries[view.stage].slice(view.slice));
  commit_products();
  shared.factor_ring.release(view.use);
  await_products<0>(d_key);
}

template <bool kForKeys>
DEVICE void consume(const Params& p, const KeyMajor& plan, Shared& shared) {
  KeyMajorControl& control = shared.control;
  u32 use = 0;
  control.for_each_work([&](const Work& work, u32 key_stage, int steps) {
    Lines lines;
    find_lines(p, work, work.first_key, lines);
    typename KeyGradient<kForKeys>::Values sums = {};
#pragma unroll 1
    for (const u32 first_use = use; use != first_use + steps; ++use) {
      const u32 stage = control.query_ring.stage(use);
      control.query_ring.await_full(use);
      const StepView view{use, stage, key_stage, work.batch, plan.slice, lines};
      if constexpr (!kForKeys) add_to_values(p, shared, view, sums);
      if constexpr (kForKeys && kWantsKey) add_to_keys(p, shared, view, sums);
      __syncwarp();
      control.query_ring.release(use);
    }

    const Work done = control.release(key_stage);
    if constexpr (kForKeys ? kWantsKey : kWantsValue) KeyGradient<kForKeys>::finish(p, plan, done, 0, sums);
  });
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void backward_keys(const __grid_constant__ Params p,
                                                                        const __grid_constant__ KeyMajor plan) {
  Shared& shared = block_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.control.init();
    shared.factor_ring.init(4, 4);
  }
  split_roles([&](int warp) { assist_key_major(p, plan, shared.buffers, shared.control, warp); },
              [&](int consumer) { consumer ? consume<true>(p, plan, shared) : consume<false>(p, plan, shared); });
}

}  // namespace jaxflash::cuda
