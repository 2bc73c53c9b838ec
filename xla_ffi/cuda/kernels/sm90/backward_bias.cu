// The gradient of a 16-bit bias on Hopper.
//
// A block takes one tile of it, and recomputes the scores of every batch entry and head that share that tile. The sum
// stays in registers, so it has a fixed order and is written once, in the bias's own type.
#include "common/score_gradient.cuh"
#include "common/sharers.cuh"
#include "sm90/params.h"
#include "sm90/tile.cuh"

namespace jaxflash::cuda {

inline constexpr int kQueryTile = 64 * kConsumers;
static_assert(kQueryTile == kStatsPadding);

using BiasTile = Tile<kQueryTile, kKeyTile>;

struct Operands {
  Tile<kQueryTile, kHeadWidth> query;
  Tile<kQueryTile, kValueWidth> d_out;
  Tile<kKeyTile, kHeadWidth> key;
  Tile<kKeyTile, kValueWidth> value;
};

struct Work {
  int first_key, first_query, plane;
  int steps;  // negative when there is no more work
};

struct Shared {
  Operands operands[2];
  BiasTile bias[2];  // and then its gradient
  Work work[2];
  Sharer sharers[2];
  Ring<2> operand_ring, bias_ring;
  Barrier results[2];
};
static_assert(sizeof(Shared) <= kMaxSharedBytes);

DEVICE Sharer sharer_of(const Params& p, u32 plane, u32 index) { return SharerCounters{plane, index}.take_sharer(p); }

template <typename Body>
DEVICE void for_sharers_that_see(const Params& p, const BiasMajor& plan, int plane, int query, int key, Body body) {
#pragma unroll 1
  for (int index = 0; index < plan.sharers; ++index) {
    const Sharer sharer = sharer_of(p, plane, index);
    const Span span = reach_of_tile<Side::kQuery, kHasSegments>(p, sharer.batch, query, kQueryTile);
    if (key < span.end && span.begin < key + kKeyTile) body(sharer);
  }
}

DEVICE void produce(const Params& p, const BiasMajor& plan, Shared& shared) {
  const u32 columns = ceil_div(p.keys, kKeyTile), rows = ceil_div(p.queries, kQueryTile);
  u32 item = 0, use = 0;
#pragma unroll 1
  for (u32 job = blockIdx.x; job < plan.planes * rows * columns; job += gridDim.x, ++item) {
    const int key = job % columns * kKeyTile, query = job / columns % rows * kQueryTile, plane = job / columns / rows;
    int steps = 0;
    for_sharers_that_see(p, plan, plane, query, key, [&](Sharer) { ++steps; });

    shared.bias_ring.await_empty(item);
    if (elected()) {
      Barrier& done = shared.bias_ring.filled(item);
      const Sharer first = sharer_of(p, plane, 0);
      const int stored_plane = plane_index(p.bias_strides, first.batch, first.head);
      shared.work[item % 2] = {key, query, stored_plane, steps};
      done.expect(steps ? sizeof(BiasTile) : 0);
      if (steps) shared.bias[item % 2].load(plan.bias, {key, query, stored_plane}, done);
    }
    for_sharers_that_see(p, plan, plane, query, key, [&](Sharer sharer) {
      shared.operand_ring.await_empty(use);
      if (elected()) {
        Barrier& done = shared.operand_ring.filled(use);
        Operands& operands = shared.operands[use % 2];
        shared.sharers[use % 2] = sharer;
        done.expect(sizeof(Operands));
        const Coordinates queries = token_box<Side::kQuery>(p, sharer.batch, sharer.head, query);
        const Coordinates keys = token_box<Side::kKey>(p, sharer.batch, sharer.head / p.group, key);
        operands.query.load(plan.query, queries, done);
        operands.key.load(plan.key, keys, done);
        operands.d_out.load(plan.d_out, queries, done);
        operands.value.load(plan.value, keys, done);
      }
      ++use;
    });
  }
  shared.bias_ring.await_empty(item);
  if (elected()) {
    shared.work[item % 2].steps = -1;
    shared.bias_ring.filled(item).arrive();
  }
}

DEVICE void store_results(const BiasMajor& plan, Shared& shared) {
  if (!elected()) return;
#pragma unroll 1
  for (u32 item = 0;; ++item) {
    shared.bias_ring.await_full(item);
    const Work& work = shared.work[item % 2];
    if (work.steps < 0) return;
    shared.results[item % 2].wait(item / 2 % 2);
    shared.bias[item % 2].store(plan.d_bias, {work.first_key, work.first_query, work.plane});
    commit_stores();
    await_store_reads();
    shared.bias_ring.empty[item % 2].arrive();
  }
}

DEVICE void add_sharer(const Params& p, Shared& shared, int consumer, u32 item, u32 use, float (&sums)[kKeyTile / 2]) {
  const Operands& operands = shared.operands[use % 2];
  float dots[kKeyTile / 2], d_weights[kKeyTile / 2];
  shared.operand_ring.await_full(use);
  const auto [batch, head] = shared.sharers[use % 2];
  const int key = shared.work[item % 2].first_key;
  Line<Side::kQuery> lines[2];
  RowStats stats[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int query = shared.work[item % 2].first_query + 64 * consumer + 16 * warp_in_warpgroup() + fragment_row(row);
    stats[row] = RowStats::load(p, RowStats::index(p, batch, head, query));
    lines[row].set_token(p, batch, query);
    lines[row].set_head(p, batch, head);
  }
  begin_products();
  multiply_by_transpose(dots, operands.query, 64 * consumer, operands.key);
  commit_products();
  multiply_by_transpose(d_weights, operands.d_out, 64 * consumer, operands.value);
  commit_products();

  await_products<1>(dots);
#pragma unroll
  for (int step = 0; step < kKeyTile / 16; ++step) {
    u32 pairs[4];
    shared.bias[item % 2].read(pairs, step, 64 * consumer);
#pragma unroll
    for (int i = 8 * step; i < 8 * step + 8; ++i) {
      const float2 bias = unpack<BiasElement>(pairs[i / 2 % 4]);
      dots[i] = lines[row_of(i)].score(p, dots[i], key + column_of(i), i % 2 ? bias.y : bias.x).value;
    }
  }
  hide<kKeyTile>(p, dots, lines, key, true);
  const auto kept = Kept<kKeyTile>::of_one_head(p, lines, key);
  await_products<0>(d_weights);
  shared.operand_ring.release(use);
#pragma unroll
  for (int i = 0; i < kKeyTile / 2; ++i) {
    const RowStats& row = stats[row_of(i)];
    sums[i] = fmaf(row.weight(p, dots[i]), weight_excess(p, d_weights[i], kept[i], row.delta), sums[i]);
  }
}

DEVICE void consume(const Params& p, Shared& shared, int consumer) {
  u32 use = 0;
#pragma unroll 1
  for (u32 item = 0;; ++item) {
    shared.bias_ring.await_full(item);
    const int steps = uniform(shared.work[item % 2].steps);
    if (steps < 0) return;
    float sums[kKeyTile / 2] = {};
#pragma unroll 1
    for (const u32 first_use = use; use != first_use + steps; ++use) add_sharer(p, shared, consumer, item, use, sums);
    shared.bias[item % 2].template write_all<BiasElement>(sums, {1, 1}, 64 * consumer);
    fence_async_proxy();
    __syncwarp();
    if (elected()) shared.results[item % 2].arrive();
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void backward_bias(const __grid_constant__ Params p,
                                                                        const __grid_constant__ BiasMajor plan) {
  extern __shared__ Shared shared[];
  if (threadIdx.x == 0) {
    shared->operand_ring.init(1, kConsumerWarps);
    shared->bias_ring.init(1, 1);
    for (Barrier& written : shared->results) written.init(kConsumerWarps);
  }
  split_roles(
      [&](int warp) {
        if (warp == 0) produce(p, plan, *shared);
        if (warp == 1) store_results(plan, *shared);
      },
      [&](int consumer) { consume(p, *shared, consumer); });
}

}  // namespace jaxflash::cuda
