// The walk of the dK and dV kernel: a block takes a tile of keys, and steps through the query tiles that see
// them, for every head of the group. So the group's sums stay in registers.
#pragma once

#include "common/row_stats.cuh"
#include "sm90/moving.cuh"
#include "sm90/sorting.cuh"

namespace jaxflash::cuda {

static_assert(kStatsPadding % kQueryTile == 0);

using KeyTile = Moving<Tile<kKeyTile, kHeadWidth>, kKeysMove>;
using ValueTile = Moving<Tile<kKeyTile, kValueWidth>, kValuesMove>;
using QueryTile = Moving<Tile<kQueryTile, kHeadWidth>, kQueriesMove>;
using OutTile = Moving<Tile<kQueryTile, kValueWidth>, false>;
using BiasTile = Tile<kQueryTile, kKeyTile>;

struct Work {
  int batch, kv_head, first_key;
  int sums;   // its place in `KeyMajor::key_sums`, or negative if the block has the tile to itself
  int steps;  // negative when there is no more work
};

// What a consumer reads of every step, in one load.
struct alignas(8) StepStart {
  int first_query;
  u32 flags;

  DEVICE bool is_marked() const { return kHasMask ? flags & 1 : flags; }  // whether any of the queries' statistics is
  DEVICE bool mixed() const { return kHasMask && flags >> 1; }
};

struct alignas(16) QueryStep {
  float lse[kQueryTile], delta[kQueryTile], max[kStatsHaveMax ? kQueryTile : 4];
  StepStart start;
  int head;
};

// Which 64 queries these are, among those of all heads.
DEVICE int rows_index(const Params& p, int batch, int head, int query) {
  return (batch * p.heads + head) * (u32(p.padded_queries) / 64) + u32(query) / 64;
}

struct KeyMajorBuffers {
  KeyTile keys[kKeyStages];
  QueryTile queries[kQueryStages];
  OutTile d_outs[kQueryStages];
  ValueTile values[kKeyStages];
  Tiles<BiasTile, kStagesBias ? kQueryStages : 0> bias;
};

struct KeyMajorControl {
  QueryStep steps[kQueryStages];
  Work work[kKeyStages];
  Ring<kKeyStages> key_ring;
  Ring<kQueryStages> query_ring;
  int rows[8];  // the latest steps' `rows_index`, for dQ, which is up to two steps behind
  static_assert(kQueryStages + 2 <= 8);

  DEVICE int& rows_of(u32 use) { return rows[use % 8]; }

  DEVICE void init() {
    key_ring.init(1, 4 * (kWarpgroups - 1));
    query_ring.init(1, kConsumerWarps);
  }

  // Calls body(work, key stage, steps) for each of the block's tiles of keys. `body` must `release` it.
  template <typename Body>
  DEVICE void for_each_work(Body body) {
#pragma unroll 1
    for (u32 item = 0;; ++item) {
      key_ring.await_full(item);
      const u32 stage = key_ring.stage(item);
      const int steps = uniform(work[stage].steps);
      if (steps < 0) return;
      body(work[stage], stage, steps);
    }
  }

  // Hands a stage of keys back to the producer, and returns a copy of its work.
  DEVICE Work release(u32 key_stage) {
    const Work done = work[key_stage];
    __syncwarp();
    key_ring.release(key_stage);
    return done;
  }
};

DEVICE void load_step(const Params& p, const KeyMajor& plan, KeyMajorBuffers& buffers, KeyMajorControl& control,
                      u32 use, int batch, int head, int query, int key, bool mixed) {
  constexpr u32 kStatBytes = kQueryTile * sizeof(float);
  const i64 row = RowStats::index(p, batch, head, query);
  static_assert(kQueryTile <= 64);
  float2 deltas{};
  if constexpr (!kStatsHaveMax)
    deltas = __ldg(reinterpret_cast<const float2*>(p.stat_delta + row) + lane_index() % (kQueryTile / 2));
  control.query_ring.await_empty(use);
  const u32 stage = control.query_ring.stage(use);
  Barrier& done = control.query_ring.filled(use);
  QueryStep& step = control.steps[stage];
  if (elected()) {
    const Coordinates at = token_box<Side::kQuery>(p, batch, head, query);
    buffers.queries[stage].load(plan.query, at, done);
    buffers.d_outs[stage].load(plan.d_out, at, done);
    load_bytes(shared_address(step.lse), p.stat_lse + row, kStatBytes, done);
    load_bytes(shared_address(step.delta), p.stat_delta + row, kStatBytes, done);
    if constexpr (kStatsHaveMax) load_bytes(shared_address(step.max), p.stat_max + row, kStatBytes, done);
    if constexpr (kStagesBias)
      buffers.bias[stage].load(plan.bias, {key, query, plane_index(p.bias_strides, batch, head)}, done);
  }

  // The consumers have no time to look for marks. The copies do not wait for that, since the phase stays open until
  // this arrival.
  const bool is_marked = __any_sync(kAllLanes, RowStats::is_marked(deltas.x) | RowStats::is_marked(deltas.y));
  if (!elected()) return;
  step.start = {query, u32(is_marked + 2 * mixed)}, step.head = head;
  if constexpr (kWantsQuery) control.rows_of(use) = rows_index(p, batch, head, query);
  done.expect(sizeof(QueryTile) + sizeof(OutTile) + (kStagesBias ? sizeof(BiasTile) : 0) +
              (2 + kStatsHaveMax) * kStatBytes);
}

DEVICE void produce_key_major(const Params& p, const KeyMajor& plan, KeyMajorBuffers& buffers,
                              KeyMajorControl& control) {
  u32 item = 0, use = 0;
  int drawn, cut = 0;
  if (plan.has_cuts && elected()) answer_roll(*plan.schedule.counters);
#pragma unroll 1
  for (int round = 0;; ++round) {
    const Schedule& schedule = plan.schedule;
    const bool second_half = round & schedule.paired;
    if (!second_half) drawn = draw(schedule.counters, round >> schedule.paired);
    if (plan.has_cuts && drawn >= plan.common_draws)
      cut = uniform(lane_index() == 0 ? choose_cut(*schedule.counters, plan.multiprocessors) : 0);
    const Tail& tail = plan.tails[cut];
    if (drawn >= tail.draws) break;
    const bool is_whole = drawn < tail.whole_jobs;
    const auto [later, share] = divide(max(drawn - tail.whole_jobs, 0), tail.shares);
    const Assignment assigned = locate_sorted(schedule, min(drawn, tail.whole_jobs) + later, second_half);
    if (assigned.rank < 0) continue;
    const int batch = assigned.batch, kv_head = assigned.part, key = assigned.rank * kKeyTile;
    const int sums =
        is_whole ? -1 : ((later << schedule.paired) + second_half) * plan.slots + min(share, plan.slots - 1);
    if (kKeyStages == 1 && elected()) {  // since the load itself has to wait for the previous tile's last step
      const Coordinates at = token_box<Side::kKey>(p, batch, kv_head, key);
      KeyTile::prefetch(plan.key, at);
      ValueTile::prefetch(plan.value, at);
    }
    const Span span = shown_to<Side::kKey>(p, batch, {key, key + kKeyTile});
    const int first_tile = span.begin / kQueryTile, tiles = ceil_div(span.end, kQueryTile) - first_tile;
    // A share takes every so-manieth step, so that it too stays level with the blocks beside it.
    const int stride = is_whole ? 1 : tail.shares.value, last = tiles * p.group - 1 - share;
    const int steps = is_whole ? last + 1 : divide(last + stride, tail.shares).quotient;

    // Blocks start a pair's first tile together and end its second together. Having the last queries at those two
    // moments keeps all blocks on the same queries throughout, so they share them in L2. Unpaired tiles
    // come longest first, so a block that is free sooner gets a longer one, and the same holds.
    // A block's rounds depend on the other blocks' speed, so a fixed order of sums counts those of a free card.
    const int lap = plan.is_reproducible && !schedule.paired ? u32(drawn) / gridDim.x : round;
    const bool backwards = !(lap & plan.alternates);
    const int first_index = backwards ? last : last - stride * (steps - 1), advance = backwards ? -stride : stride;
    struct Place {
      int head, query;
    };
    const auto place = [&](int step) {
      const u32 index = first_index + step * advance;
      const u32 inner_count = plan.heads_inner ? p.group : tiles;
      const int outer = index / inner_count, inner = index % inner_count, tile = plan.heads_inner ? outer : inner;
      return Place{kv_head * p.group + (plan.heads_inner ? inner : outer), (first_tile + tile) * kQueryTile};
    };
    const auto content = [&](int step) {
      const auto [head, query] = place(step);
      return tile_content(p, batch, head, {query, query + kQueryTile}, {key, key + kKeyTile});
    };
    const int unmasked = count_unmasked(steps, content);

    prefetch_key_mask(p, batch, key, kKeyTile);
    control.key_ring.await_empty(item);
    if (elected()) {
      const u32 stage = control.key_ring.stage(item);
      Barrier& done = control.key_ring.filled(item);
      control.work[stage] = {batch, kv_head, key, sums, unmasked};
      done.expect(sizeof(KeyTile) + (kWantsKey ? sizeof(ValueTile) : 0));
      const Coordinates at = token_box<Side::kKey>(p, batch, kv_head, key);
      buffers.keys[stage].load(plan.key, at, done);
      if constexpr (kWantsKey) buffers.values[stage].load(plan.value, at, done);
    }
    ++item;

    for_unmasked(steps, content, [&](int step, bool mixed) {
      const auto [head, query] = place(step);
      load_step(p, plan, buffers, control, use++, batch, head, query, key, mixed);
    });
  }
  control.key_ring.await_empty(item);
  if (elected()) {
    control.work[control.key_ring.stage(item)].steps = -1;
    control.key_ring.filled(item).arrive();
  }
}

// A tile's first and last key give a good enough guess of how many queries see it.
extern "C" __global__ __launch_bounds__(kSortingThreads) void sort_key_tiles(
    const __grid_constant__ Params p, const __grid_constant__ Schedule schedule) {
  sort_jobs(schedule, [&](const Assignment& job) {
    const auto seen_by = [&](int key) {
      const Span span = reach_of<Side::kKey, kHasSegments>(p, job.batch, job.rank * kKeyTile + key).span;
      return span.end - span.begin;
    };
    const int seen = max(seen_by(0), seen_by(kKeyTile - 1));
    if constexpr (!kHasMaskMod) return seen;
    const SpanParts<Side::kKey> parts{{0, p.queries}};
    const Span keys{job.rank * kKeyTile, (job.rank + 1) * kKeyTile};
    int shown = 0;
#pragma unroll kMaskModIsShort ? 4 : 1
    for (int part = 0; part < 32; ++part) shown += parts.may_show(p, job.batch, job.part * p.group, keys, part);
    return min(seen, shown * parts.size);
  });
}

// The first warpgroup's work. Three of its warps would be idle, which makes the sinks' gradient free.
DEVICE void assist_key_major(const Params& p, const KeyMajor& plan, KeyMajorBuffers& buffers, KeyMajorControl& control,
                             int warp) {
  if (warp == 0) return produce_key_major(p, plan, buffers, control);
  if (!p.d_sinks && !p.d_scales) return;
#pragma unroll 1
  for (u32 head = (warp - 1) * gridDim.x + blockIdx.x; head < p.batch * p.heads; head += 3 * gridDim.x)
    sum_head_gradients<1>(p, head);
}

}  // namespace jaxflash::cuda
