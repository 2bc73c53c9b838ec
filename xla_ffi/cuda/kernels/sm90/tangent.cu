// The tangents of the output and of L on Hopper, from the forward pass's results:
//
//   tS = tQ K' + Q tK'      tL = rowsum(P * tS)      tO = (P * tS) V + P tV - tL O
//
// L is known, so there is no running maximum and one accumulator is enough.
#include "common/score_gradient.cuh"
#include "sm90/query_major.cuh"

namespace jaxflash::cuda {

using QueryTile = Moving<Tile<64, kHeadWidth>, kQueriesMove>;
using OutTile = Tile<64, kValueWidth>;
using Queries = Stationary<QueryTile, kRowsInRegisters>;

inline constexpr bool kScoresMove = kDotsMove || kBiasMoves || kScaleMoves;

union Rows {
  static constexpr bool kHasResult = true;
  static constexpr int kLoadedSlabs = QueryTile::kLoadedSlabs;
  QueryTile query;
  OutTile out;

  DEVICE static void prefetch_stats(const Params&, int, int, int, int) {}
  DEVICE static void prefetch(const QueryMajor& plan, Coordinates at) { QueryTile::prefetch(plan.query, at); }
  DEVICE void load(const QueryMajor& plan, Coordinates at, Barrier& done) { query.load(plan.query, at, done); }
  DEVICE OutTile& result() { return out; }
};

// This thread's share of its two rows.
struct Sums {
  float t_out[kValueWidth / 2] = {};
  float t_lse[2] = {};  // of the rounded terms that multiply V, so that what a row's tS share cancels against O
};

DEVICE RowStats stats_of(const QueryWalk<Rows>& walk, int row) {
  const auto [batch, token, head] = walk.row(row);
  return RowStats::of(walk.p, batch, token, Residuals::of(walk.p, batch, token, head), 0);
}

// The tangent of a score. `dot` is the product itself wherever the scale moves.
DEVICE float move_score(const Params& p, const Line<Side::kQuery>& line, int column, float slope, float dot,
                        float t_dot, float t_scale) {
  float t_score = !kDotsMove ? 0 : t_dot * (kPlainScale ? p.scale : line.scale);
  if constexpr (kScaleMoves) t_score = fmaf(dot, t_scale, t_score);
  t_score *= slope;
  if constexpr (kBiasMoves) t_score += to_float(static_cast<const BiasElement*>(p.t_bias)[line.bias_index(p, column)]);
  return t_score;
}

DEVICE void add_tile(QueryWalk<Rows>& walk, int tile, const Queries& queries, const RowStats (&stats)[2],
                     const float (&t_scales)[2], Sums& sums) {
  const Params& p = walk.p;
  float dots[kKeyTile / 2], t_dots[kKeyTile / 2];
  walk.shared.key_ring.await_full(walk.use);
  const KeyStep step = walk.step(tile);
  begin_products();
  queries.times_transpose(dots, walk.keys(walk.use));
  commit_products();
  multiply_moving(t_dots, queries, walk.keys(walk.use));
  commit_products();

  const auto kept = Kept<kKeyTile>::of_one_head(p, walk.lines, step.first_key);
  await_products<1>(dots);
  const auto visible = Visible<kKeyTile>::prepare(p, dots, walk.lines, step.first_key, step.mixed, has_mark(stats),
                                                  [&](int i) { return walk.row(row_of(i)); });
  // Where the weights need no more than their own registers, they are found while the second product runs.
  constexpr bool kWeighsFirst = kFactoredScores && !kHasSoftcap;
  if constexpr (kWeighsFirst) {
#pragma unroll
    for (int i = 0; i < kKeyTile / 2; ++i) dots[i] = stats[row_of(i)].weight(p, dots[i]);
    pin(dots);
  }
  await_products<0>();
  if constexpr (kDotsMove) pin(t_dots);
  walk.shared.key_ring.release(walk.use);

  u32 weights[kKeyTile / 4], t_weights[kKeyTile / 4];
  walk.with_bias(step.first_key, [&](int first, float low_bias, float high_bias) {
    const int row = row_of(first);
    const auto& line = walk.lines[row];
    float weight[2], term[2];
#pragma unroll
    for (int i = first; i < first + 2; ++i) {
      const int column = step.first_key + column_of(i);
      const float bias = i == first ? low_bias : high_bias;
      const Pair pair =
          kWeighsFirst ? Pair{dots[i], 1} : Pair::of(p, line, stats[row], dots[i], column, bias, visible[i]);
      weight[i % 2] = pair.weight;
      term[i % 2] = pair.weight * move_score(p, line, column, pair.slope, dots[i], t_dots[i], t_scales[row]);
      if (kBiasMoves && pair.weight == 0) term[i % 2] = 0;  // a hidden pair's bias may hold anything
    }
    const u32 rounded = pack<Element>(term[0], term[1]);
    const u32 survivors = (kept[first] ? 0x0000FFFF : 0) | (kept[first + 1] ? 0xFFFF0000 : 0);
    weights[first / 2] = pack<Element>(weight[0], weight[1]) & survivors;
    t_weights[first / 2] = rounded & survivors;
    if constexpr (kScoresMove) sums.t_lse[row] += unpack<Element>(rounded).x + unpack<Element>(rounded).y;
  });

  walk.shared.value_ring.await_full(walk.use);
  if constexpr (kValuesMove) pin(weights);
  if constexpr (kScoresMove) pin(t_weights);
  begin_products(sums.t_out);
  if constexpr (kScoresMove) multiply_add(sums.t_out, t_weights, walk.values(walk.use));
  if constexpr (kValuesMove) multiply_add(sums.t_out, weights, walk.values(walk.use).tangent());
  commit_products();
  await_products<0>(sums.t_out);
  walk.release_bias(walk.use);
  walk.shared.value_ring.release(walk.use++);
}

// Adds the sink's part of tL, subtracts tL O, and stores both results.
DEVICE void finish(QueryWalk<Rows>& walk, Sums& sums) {
  const Params& p = walk.p;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto [batch, token, head] = walk.row(row);
    const i64 index = row_index(p, batch, min(token, p.queries - 1), head);
    const float of_sink =
        p.t_sinks ? stats_of(walk, row).sink_weight(sink_of(p, batch, head)) * p.t_sinks[batch * p.heads + head] : 0;
    const float t_lse = quad_sum(sums.t_lse[row]) + of_sink;
    const u32* out = static_cast<const u32*>(p.out) + index * (kValueSize / 2) + lane_index() % 4;
#pragma unroll
    for (int i = 2 * row; i < kValueSize / 2; i += 4) {
      const float2 pair = unpack<Element>(__ldg(out + i / 4 * 4));
      sums.t_out[i] = fmaf(-t_lse, pair.x, sums.t_out[i] * weight_factor(p));
      sums.t_out[i + 1] = fmaf(-t_lse, pair.y, sums.t_out[i + 1] * weight_factor(p));
    }
    if (token < p.queries && lane_index() % 4 == 0) p.t_lse[index] = t_lse;
  }
  __syncwarp();
  walk.store(sums.t_out, {1, 1});
}

DEVICE void consume(const Params& p, const QueryMajor& plan, QueryMajorShared<Rows>& shared, int consumer) {
  QueryWalk<Rows> walk{p, plan, shared, consumer};
  while (walk.next()) {
    const RowStats stats[] = {stats_of(walk, 0), stats_of(walk, 1)};
    float t_scales[2] = {};
#pragma unroll
    for (int row = 0; kScaleMoves && row < 2; ++row)
      t_scales[row] = p.scale * p.t_scales[walk.row(row).batch * p.heads + walk.row(row).head];
    Queries queries(walk.rows().query, 0);
    Sums sums;
#pragma unroll 1
    for (int tile = 0; tile < walk.tiles; ++tile) {
      if (tile < walk.begin || tile >= walk.end) {
        walk.skip();
        continue;
      }
      add_tile(walk, tile, queries, stats, t_scales, sums);
      queries.keep_alive(plan.zero);
    }
    finish(walk, sums);
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void tangent(const __grid_constant__ Params p,
                                                                  const __grid_constant__ QueryMajor plan) {
  run_query_major<Rows, consume>(p, plan);
}

}  // namespace jaxflash::cuda
