// The forward pass on Hopper for heads above 256.
//
// Two warpgroups share 64 rows, and each sums one slice of their output. The first also finds the weights, and hands
// them to the second. Shared memory has no room for the next tile's scores to be made early, so a step runs in order.
// In latent attention, one tile serves as keys and as values.
#include "common/dropout.cuh"
#include "sm90/forward_rows.cuh"
#include "sm90/parcel.cuh"

namespace jaxflash::cuda {

using Weights = u32[kKeyTile / 4];

struct Handover {
  static constexpr int kFull = 1, kEmpty = 2;  // named barriers

  Parcel<u32, kKeyTile / 4> weights;
  Parcel<float, 4> pivots_and_sums;

  DEVICE void give(const Weights& own, const Softmax& softmax) {
    named_sync(kEmpty, 256);
    weights.put(own);
    pivots_and_sums.put({softmax.pivot[0], softmax.pivot[1], softmax.sum[0], softmax.sum[1]});
    named_arrive(kFull, 256);
  }

  // Rescales `out` as the giver did its own.
  DEVICE void take(Weights& own, Softmax& softmax, OutSums& out) const {
    float given[4];
    named_sync(kFull, 256);
    weights.get(own);
    pivots_and_sums.get(given);
    named_arrive(kEmpty, 256);
    if (__any_sync(kAllLanes, given[0] != softmax.pivot[0] || given[1] != softmax.pivot[1])) {
      const float shrink[] = {fast_exp(softmax.pivot[0] - given[0]), fast_exp(softmax.pivot[1] - given[1])};
#pragma unroll
      for (int i = 0; i < Slice<kValueSize>::kWidth / 2; ++i) out[i] *= shrink[row_of(i)];
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) softmax.pivot[row] = given[row], softmax.sum[row] = given[2 + row];
  }
};

DEVICE void find_weights(QueryWalk<Rows>& walk, int tile, Weights& weights, Softmax& softmax, OutSums& out) {
  const Params& p = walk.p;
  const KeyStep step = walk.step(tile);
  float scores[kKeyTile / 2];
  begin_products();
  multiply_by_transpose(scores, walk.rows().query, 0, walk.keys(walk.use));
  commit_products();
  await_products<0>(scores);
  if constexpr (!kValuesInKeys) walk.shared.key_ring.release(walk.use);
  if constexpr (!kPlainScores) {
    walk.with_bias(step.first_key, [&](int i, float low, float high) {
      const auto& line = walk.lines[row_of(i)];
      scores[i] = line.score(p, scores[i], {step.first_key, i}, low).value;
      scores[i + 1] = line.score(p, scores[i + 1], {step.first_key, i + 1}, high).value;
    });
  }
  hide<kKeyTile>(p, scores, walk.lines, step.first_key, step.mixed);
  softmax.add(p, scores, out, [&](int i, float low, float high) { weights[i / 2] = pack<Element>(low, high); });
  if constexpr (kHasDropout) {
    draw_dropout<kKeyTile>(p, walk.lines, step.first_key, [&](int i, bool is_kept) {
      if (!is_kept) weights[i / 2] &= i % 2 ? 0x0000FFFF : 0xFFFF0000;
    });
  }
}

template <int kSlice>
DEVICE void sum_slice(const Params& p, const QueryMajor& plan, QueryMajorShared<Rows>& shared) {
  QueryWalk<Rows> walk{p, plan, shared, 0};
  Handover& handover = shared.template spare<Handover>();
  if constexpr (kSlice == 1) named_arrive(Handover::kEmpty, 256);
  while (walk.await_rows()) {
    if constexpr (kSlice == 0) walk.find_lines();
    OutSums out = {};
    Softmax softmax;
#pragma unroll 1
    for (int tile = 0; tile < walk.tiles; ++tile, ++walk.use) {
      Weights weights;
      shared.key_ring.await_full(walk.use);
      if constexpr (kSlice == 0) {
        find_weights(walk, tile, weights, softmax, out);
        handover.give(weights, softmax);
      } else {
        if constexpr (!kValuesInKeys) shared.key_ring.release(walk.use);
        handover.take(weights, softmax, out);
      }
      if constexpr (!kValuesInKeys) shared.value_ring.await_full(walk.use);
      begin_products(weights, out);
      multiply_add(out, weights, walk.values(walk.use).slice(kSlice));
      commit_products();
      await_products<0>(out);
      (kValuesInKeys ? shared.key_ring : shared.value_ring).release(walk.use);
    }
    kTasks ? store_task(walk, softmax, out) : RowEnding(walk, softmax).store(walk, out);
  }
}

DEVICE void consume(const Params& p, const QueryMajor& plan, QueryMajorShared<Rows>& shared, int slice) {
  slice ? sum_slice<1>(p, plan, shared) : sum_slice<0>(p, plan, shared);
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void forward(const __grid_constant__ Params p,
                                                                  const __grid_constant__ QueryMajor plan) {
  static_assert(kSlices == 2 && kConsumers == 1 && kBiasStages == 0);
  run_query_major<Rows, consume>(p, plan);
}

}  // namespace jaxflash::cuda
