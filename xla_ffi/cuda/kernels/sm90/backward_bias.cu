// The gradient of a 16-bit bias on Hopper.
//
// A block takes one tile of it, and recomputes the scores of every batch entry and head that share that tile. The sum
// stays in registers, so it has a fixed order and is written once, in the bias's own type. Where the tiles are too few
// for the card, several blocks each take a share of the sharers, and `join_shares` adds up their float32 sums.
#include "common/score_gradient.cuh"
#include "common/sharers.cuh"
#include "sm90/schedule.cuh"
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
  int first_key, first_query, plane, job;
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

struct Corner {
  int key, query, plane;

  DEVICE static Corner of(const Params& p, u32 tile) {
    const u32 columns = ceil_div(p.keys, kKeyTile), rows = ceil_div(p.queries, kQueryTile);
    return {int(tile % columns * kKeyTile), int(tile / columns % rows * kQueryTile), int(tile / columns / rows)};
  }

  // Partitioning may leave spare planes between those that are used.
  DEVICE int stored_plane(const Params& p) const {
    const Sharer first = sharer_of(p, plane, 0);
    return plane_index(p.bias_strides, first.batch, first.head);
  }
};

// A job's sums are in the order of the consumers' registers.
inline constexpr int kJobVectors = kQueryTile * kKeyTile / 4, kConsumerThreads = 128 * kConsumers;

template <typename Body>
DEVICE void for_sharers_that_see(const Params& p, const BiasMajor& plan, u32 job, Body body) {
  const auto [key, query, plane] = Corner::of(p, job % plan.tiles);
#pragma unroll 1
  for (int index = job / plan.tiles; index < plan.sharers; index += plan.shares) {
    const Sharer sharer = sharer_of(p, plane, index);
    const Span span = reach_of_tile<Side::kQuery, kHasSegments>(p, sharer.batch, query, kQueryTile);
    if (key < span.end && span.begin < key + kKeyTile) body(sharer);
  }
}

DEVICE void produce(const Params& p, const BiasMajor& plan, Shared& shared) {
  u32 item = 0, use = 0;
#pragma unroll 1
  for (u32 job; (job = draw(plan.counters, item)) < plan.tiles * plan.shares; ++item) {
    const Corner corner = Corner::of(p, job % plan.tiles);
    const int key = corner.key, query = corner.query;
    int steps = 0;
    for_sharers_that_see(p, plan, job, [&](Sharer) { ++steps; });

    shared.bias_ring.await_empty(item);
    if (elected()) {
      Barrier& done = shared.bias_ring.filled(item);
      const int stored_plane = corner.stored_plane(p);
      shared.work[item % 2] = {key, query, stored_plane, int(job), steps};
      done.expect(steps ? sizeof(BiasTile) : 0);
      if (steps) shared.bias[item % 2].load(plan.bias, {key, query, stored_plane}, done);
    }
    for_sharers_that_see(p, plan, job, [&](Sharer sharer) {
      prefetch_key_mask(p, sharer.batch, key, kKeyTile);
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
    if (plan.shares == 1) shared.bias[item % 2].store(plan.d_bias, {work.first_key, work.first_query, work.plane});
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
      dots[i] = lines[row_of(i)].score(p, dots[i], {key, i}, i % 2 ? bias.y : bias.x).value;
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

DEVICE void consume(const Params& p, const BiasMajor& plan, Shared& shared, int consumer) {
  u32 use = 0;
#pragma unroll 1
  for (u32 item = 0;; ++item) {
    shared.bias_ring.await_full(item);
    const int steps = uniform(shared.work[item % 2].steps);
    if (steps < 0) return;
    float sums[kKeyTile / 2] = {};
#pragma unroll 1
    for (const u32 first_use = use; use != first_use + steps; ++use) add_sharer(p, shared, consumer, item, use, sums);
    if (plan.shares == 1) {
      shared.bias[item % 2].template write_all<BiasElement>(sums, {1, 1}, 64 * consumer);
    } else {
      float4* const own =
          reinterpret_cast<float4*>(plan.sums) + shared.work[item % 2].job * kJobVectors + threadIdx.x - 128;
#pragma unroll
      for (int i = 0; i < kKeyTile / 2; i += 4)
        own[i / 4 * kConsumerThreads] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
    publish_writes(shared.results[item % 2]);
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void backward_bias(const __grid_constant__ Params p,
                                                                        const __grid_constant__ BiasMajor plan) {
  Shared& shared = block_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.operand_ring.init(1, kConsumerWarps);
    shared.bias_ring.init(1, 1);
    for (Barrier& written : shared.results) written.init(kConsumerWarps);
  }
  split_roles(
      [&](int warp) {
        if (warp == 0) produce(p, plan, shared);
        if (warp == 1) store_results(plan, shared);
      },
      [&](int consumer) { consume(p, plan, shared, consumer); });
}

// One block for each eight keys of a tile.
extern "C" __global__ __launch_bounds__(kConsumerThreads) void join_shares(const __grid_constant__ Params p,
                                                                           const __grid_constant__ BiasMajor plan) {
  constexpr int kBlocks = kKeyTile / 8;
  const float4* own = reinterpret_cast<const float4*>(plan.sums) + blockIdx.x * kConsumerThreads + threadIdx.x;
  float4 sum{};
#pragma unroll 8
  for (int share = 0; share < plan.shares; ++share) {
    const float4 part = own[share * plan.tiles * kJobVectors];
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  const Corner corner = Corner::of(p, blockIdx.x / kBlocks);
  const int query = corner.query + threadIdx.x / 32 * 16 + fragment_row(0);
  const int key = corner.key + blockIdx.x % kBlocks * 8 + column_of(0);
  const i64 columns = p.bias_strides.query;
  u32* const to =
      reinterpret_cast<u32*>(p.d_bias) + ((i64(corner.stored_plane(p)) * p.queries + query) * columns + key) / 2;
  if (key < p.keys && query < p.queries) to[0] = pack<BiasElement>(sum.x, sum.y);
  if (key < p.keys && query + 8 < p.queries) to[4 * columns] = pack<BiasElement>(sum.z, sum.w);
}

}  // namespace jaxflash::cuda
