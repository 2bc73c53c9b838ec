// The main backward kernel. A block owns a tile of keys, and walks the queries of all heads that share them.
//
// Each step has two phases. The first rebuilds the transposed weights and their gradient, and leaves both in shared
// memory. The second multiplies them into dK and dV, which stay in registers, and into a share of dQ, which is added to
// global memory. Each product has its own division among the warps, so one design serves every head size.
#include "functions/captured_sums.cuh"
#include "sm80/lines.cuh"
#include "sm80/strip_gradient.cuh"
#include "sm80/sums.cuh"
#include "sm80/walk.cuh"

namespace jaxflash::cuda::sm80 {

inline constexpr bool kNeedsScoreGradient = kWantsQuery || kWantsKey || kWantsBias || kWantsCaptured;
inline constexpr int kStats = kStatsHaveMax ? 3 : 2;
static_assert(kStatsPadding % kQueries == 0 && kStatsPadding % kKeys == 0 && kStages <= 2);

using KeyTile = Tile<kKeys, kHeadWidth>;
using ValueTile = Tile<kKeys, kValueWidth>;
using QueryTile = Tile<kQueries, kHeadWidth>;
using DOutTile = Tile<kQueries, kValueWidth>;
using PairTile = Tile<kKeys, kQueries>;
using PairGrid = WarpGrid<kKeys, kQueries>;
inline constexpr int kKeyStrips = PairGrid::kHeight / 16;
using KeyLines = Lines<Side::kKey, kKeyStrips>;

// The keys that a block owns.
struct KeyBlock {
  int batch, kv_head, first, split;

  DEVICE static KeyBlock of(const Params& p, const Order& order, const Sums& sums) {
    const Place place = place_of_block(order);
    const u32 pair = place.unit / sums.splits;
    return {int(pair / p.kv_heads), int(pair % p.kv_heads), int(place.tile * kKeys), int(place.unit % sums.splits)};
  }

  DEVICE auto describe(const Params& p) const {
    return [&](KeyLines::Array& lines) {
      const int own = first + PairGrid::row() + anew(lane_index()) / 4;
#pragma unroll
      for (int i = 0; i < 2 * kKeyStrips; ++i) lines[i / 2][i % 2].set_token(p, batch, own + 8 * i);
    };
  }
};

// The queries of one step.
struct Visit {
  int head, first;
  bool mixed, exists;
};

// Where they are in shared memory. A lone stage is for when that is short, so it leaves the statistics in global
// memory.
struct Stage {
  static constexpr bool kHoldsStats = kStages > 1;
  static constexpr int kTileBytes = QueryTile::kBytes + DOutTile::kBytes;
  static constexpr int kBytes = kTileBytes + (kHoldsStats ? round_up(4 * kStats * kQueries, 128) : 0);

  char* memory;

  DEVICE QueryTile queries() const { return {shared_address(memory)}; }
  DEVICE DOutTile d_out() const { return {queries().end()}; }

  DEVICE void fetch(const Params& p, int batch, Visit visit, Span span) const {
    if (!visit.exists) span = {};
    fetch_tokens<kHeadSize>(queries(), p.query, batch, p.queries, p.heads, visit.head, visit.first, span);
    fetch_tokens<kValueSize>(d_out(), p.d_out, batch, p.queries, p.heads, visit.head, visit.first, span);
    static_assert(kStats * kQueries <= 4 * kThreads);
    const u32 own = 4 * anew(thread_index());
    copy_async_if(kHoldsStats && visit.exists && own < kStats * kQueries, d_out().end() + 4 * own,
                  in_global(p, batch, visit, own / kQueries) + own % kQueries);
    commit_copies();
  }

  // Those of the query in column `i` of a fragment that starts `first` queries into the stage.
  DEVICE RowStats stats(const Params& p, int batch, Visit visit, int first, int i) const {
    const auto read = [&](int which) {
      const float2 pair = *reinterpret_cast<const float2*>(stat(p, batch, visit, which) + first + column_of(i / 4 * 4));
      return i % 2 ? pair.y : pair.x;
    };
    return {read(0), read(1), kStatsHaveMax ? read(2) : 0};
  }

  // The lanes look at one each of N queries.
  template <int N>
  DEVICE bool sees_mark(const Params& p, int batch, Visit visit, int first) const {
    static_assert(N <= 32);
    return RowStats::is_marked(stat(p, batch, visit, 1)[first + anew(lane_index()) % N]);
  }

 private:
  DEVICE const float* stat(const Params& p, int batch, Visit visit, int which) const {
    return kHoldsStats ? reinterpret_cast<const float*>(memory + kTileBytes) + which * kQueries
                       : in_global(p, batch, visit, which);
  }

  DEVICE static const float* in_global(const Params& p, int batch, Visit visit, int which) {
    const float* array = which == 0 ? p.stat_lse : which == 1 || !kStatsHaveMax ? p.stat_delta : p.stat_max;
    return array + RowStats::index(p, batch, visit.head, visit.first);
  }
};

struct Memory {
  static constexpr int kFixedBytes = KeyTile::kBytes + ValueTile::kBytes + 2 * PairTile::kBytes;
  static_assert(kFixedBytes + kStages * Stage::kBytes == kSharedBytes);

  KeyTile keys{shared_address(dynamic_shared_memory())};
  ValueTile values{keys.end()};
  PairTile weights{values.end()}, d_dots{weights.end()};

  DEVICE Stage stage(int index) const { return {dynamic_shared_memory() + kFixedBytes + index * Stage::kBytes}; }
};

// The first phase, for this warp's keys and kQueriesAtOnce of the queries, from `column`. The instructions of
// `meanwhile` go between those of the first product.
template <typename Meanwhile>
DEVICE void rebuild_pairs(const Params& p, const Memory& memory, const Stage& stage, const KeyBlock& block, Visit visit,
                          const KeyLines& lines, u32 column, OpenSums (&open_sums)[kKeyStrips], Meanwhile meanwhile) {
  constexpr int N = kQueriesAtOnce < PairGrid::kWidth ? kQueriesAtOnce : PairGrid::kWidth;
  const int first = visit.first + column;
  float dots[kKeyStrips][N / 2] = {}, d_weights[kKeyStrips][N / 2] = {};
  multiply<Over::kHeadMirrored, kHeadSize>(
      dots, View<KeyTile>{memory.keys, PairGrid::row()}.left(),
      View<QueryTile>{stage.queries(), column, 0, anew(lane_index())}.right_transposed());
  meanwhile();
  lines.prepare<N>(p, dots, first, visit.mixed, block.describe(p));
  recentre(p, reinterpret_cast<float (&)[kKeyStrips * N / 2]>(dots), stage.sees_mark<N>(p, block.batch, visit, column),
           [&](int i) { return QueryPlace{block.batch, first + column_of(i % (N / 2)), visit.head}; });
  if constexpr (kNeedsScoreGradient) {
    multiply<Over::kHead, kValueSize>(d_weights, View<ValueTile>{memory.values, PairGrid::row()}.left(),
                                      View<DOutTile>{stage.d_out(), column}.right_transposed());
  }

  Operand weights[kKeyStrips][N / 16], d_dots[kKeyStrips][N / 16];
#pragma unroll
  for (int strip = 0; strip < kKeyStrips; ++strip) {
    const auto add_to_bias = [&](int i, float d_score) {
      if (d_score != 0)
        atomic_add(p.d_bias + lines.of_strip[strip][row_of(i)].bias_index(p, first + column_of(i)), d_score);
    };
    FragmentSums<N, Side::kKey> captured(p, open_sums[strip], lines.of_strip[strip], first);
    differentiate<N>(
        p, lines.of_strip[strip], first, dots[strip], d_weights[strip],
        [&](int i) { return stage.stats(p, block.batch, visit, column, i); },
        [&](int i, const PairGradient& low, const PairGradient& high) {
          weights[strip][i / 8].set(i, low.weight, high.weight);
          d_dots[strip][i / 8].set(i, low.d_dot, high.d_dot);
          if constexpr (kWantsBias) add_to_bias(i, low.d_bias), add_to_bias(i + 1, high.d_bias);
          captured.add(i, low.modified, low.d_score), captured.add(i + 1, high.modified, high.d_score);
        });
    captured.finish();
  }
  const u32 lane = anew(lane_index());
#pragma unroll
  for (int strip = 0; strip < kKeyStrips; ++strip) {
#pragma unroll
    for (int n = 0; n < N / 16; ++n) {
      if constexpr (kWantsValue)
        View<PairTile, N>{memory.weights, PairGrid::row(), column, lane}.store(strip, n, weights[strip][n]);
      if constexpr (kWantsQuery || kWantsKey)
        View<PairTile, N>{memory.d_dots, PairGrid::row(), column, lane}.store(strip, n, d_dots[strip][n]);
    }
  }
}

struct KeyGradients {
  Piece<kKeys, kHeadWidth> d_key;
  Piece<kKeys, kValueWidth> d_value;

  DEVICE void write(const Params& p, const Sums& sums, const KeyBlock& block) const {
    const auto [batch, kv_head, first, split] = block;
    if (sums.splits > 1) {
      const i64 pair = (i64(split % sums.planes) * p.batch + batch) * p.kv_heads + kv_head;
      if constexpr (kWantsKey) d_key.add_to(sums.key, pair * sums.padded_keys + first);
      if constexpr (kWantsValue) d_value.add_to(sums.value, pair * sums.padded_keys + first);
    } else {
      if constexpr (kWantsKey)
        d_key.store<kHeadSize>(p.d_key, batch, p.keys, p.kv_heads, kv_head, first, dot_factor(p));
      if constexpr (kWantsValue)
        d_value.store<kValueSize>(p.d_value, batch, p.keys, p.kv_heads, kv_head, first, weight_factor(p));
    }
  }
};

// Goes from the last queries to the first, so that causal blocks which start together read the same ones together.
class QueryWalk {
 public:
  const Span span;

  DEVICE QueryWalk(const Params& p, const KeyBlock& block, int splits)
      : span(shown_to<Side::kKey>(p, block.batch, {block.first, block.first + kKeys})),
        walk_(block.split, splits, (ceil_div(span.end, kQueries) - span.begin / kQueries) * p.group) {}

  DEVICE Visit next(const Params& p, const KeyBlock& block) {
    const auto visit_of = [&](Step step) {
      const int tile = ceil_div(span.end, kQueries) - 1 - u32(step.index) / p.group;
      return Visit{block.kv_head * p.group + int(u32(step.index) % p.group), tile * kQueries, step.mixed,
                   walk_.includes(step)};
    };
    return visit_of(walk_.next([&](int index) {
      const Visit visit = visit_of({index});
      return tile_content(p, block.batch, visit.head, {visit.first, visit.first + kQueries},
                          {block.first, block.first + kKeys});
    }));
  }

 private:
  Walk walk_;
};

extern "C" __global__ __launch_bounds__(kThreads, 1) void key_gradient(const __grid_constant__ Params p, Order order,
                                                                       Sums sums) {
  const KeyBlock block = KeyBlock::of(p, order, sums);
  const int batch = block.batch;
  const Memory memory;
  const Span present{0, length<Side::kKey>(p, batch)};
  fetch_tokens<kHeadSize>(memory.keys, p.key, batch, p.keys, p.kv_heads, block.kv_head, block.first, present);
  if constexpr (kNeedsScoreGradient)
    fetch_tokens<kValueSize>(memory.values, p.value, batch, p.keys, p.kv_heads, block.kv_head, block.first, present);
  QueryWalk walk(p, block, sums.splits);
  Visit next = walk.next(p, block);
  memory.stage(0).fetch(p, batch, next, walk.span);
  KeyLines lines(block.describe(p));
  await_copies();
  memory.keys.settle();
  if constexpr (kNeedsScoreGradient) memory.values.settle();

  KeyGradients gradients;
  OpenSums open_sums[kKeyStrips];
  for (int current = 0; next.exists; current = kStages - 1 - current) {
    const Stage stage = memory.stage(current), next_stage = memory.stage(kStages - 1 - current);
    const Visit visit = next;
    next = walk.next(p, block);
    stage.queries().settle();
    stage.d_out().settle();
    __syncthreads();
    const auto fetch_next = [&] { next_stage.fetch(p, anew(batch), next, walk.span); };

    if (PairGrid::has_piece()) {
#pragma unroll
      for (int i = 0; i < 2 * kKeyStrips; ++i) lines.of_strip[i / 2][i % 2].set_head(p, batch, visit.head);
      constexpr int kUnroll = kQueriesAtOnce / 16;  // short steps are for calls that are short of registers
#pragma unroll kUnroll
      for (int column = 0; column < PairGrid::kWidth; column += kQueriesAtOnce) {
        rebuild_pairs(p, memory, stage, block, visit, lines, PairGrid::column() + column, open_sums, [&] {
          if (kStages == 2 && column == 0) fetch_next();
        });
      }
    } else if constexpr (kStages == 2) {
      fetch_next();
    }
    __syncthreads();

    if constexpr (kWantsValue) gradients.d_value.add_product<false>(memory.weights, stage.d_out());
    if constexpr (kWantsKey) gradients.d_key.add_product<false>(memory.d_dots, stage.queries());
    if constexpr (kStages == 1) {
      __syncthreads();
      fetch_next();
    }
    if constexpr (kWantsQuery) {
      Piece<kQueries, kHeadWidth> d_query;
      d_query.add_product<true>(memory.d_dots, memory.keys);
      d_query.add_to(sums.query, RowStats::index(p, anew(batch), visit.head, visit.first));
    }
    await_copies();
  }
#pragma unroll
  for (OpenSums& strip : open_sums) strip.close_all(p);
  gradients.write(p, sums, KeyBlock::of(p, order, sums));
}

#define ROUNDING_KERNEL(name) \
  extern "C" __global__ __launch_bounds__(32 * kRoundingWarps, 1) void name(const __grid_constant__ Params p, Sums sums)

ROUNDING_KERNEL(round_d_query) {
  round_sum<kHeadSize, kHeadWidth>(sums.query, 1, p.d_query, p.batch, p.queries, p.heads, dot_factor(p));
}

ROUNDING_KERNEL(round_d_key) {
  round_sum<kHeadSize, kHeadWidth>(sums.key, sums.planes, p.d_key, p.batch, p.keys, p.kv_heads, dot_factor(p));
}

ROUNDING_KERNEL(round_d_value) {
  round_sum<kValueSize, kValueWidth>(sums.value, sums.planes, p.d_value, p.batch, p.keys, p.kv_heads, weight_factor(p));
}

}  // namespace jaxflash::cuda::sm80
