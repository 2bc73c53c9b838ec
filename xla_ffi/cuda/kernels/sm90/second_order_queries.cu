// The change of dQ along a direction, on Hopper. It walks as backward_queries.cu does.
#include "sm90/query_major.cuh"
#include "sm90/second_order.cuh"

namespace jaxflash::cuda {

using QueryTile = Moving<Tile<64, kHeadWidth>, kQueriesMove>;
using OutTile = Moving<Tile<64, kValueWidth>, false>;

struct Rows {
  static constexpr bool kHasResult = true;
  static constexpr int kLoadedSlabs = QueryTile::kLoadedSlabs + OutTile::kLoadedSlabs;
  QueryTile query;
  OutTile d_out;

  DEVICE static void prefetch_stats(const Params&, int, int, int, int) {}

  DEVICE static void prefetch(const QueryMajor& plan, Coordinates at) {
    QueryTile::prefetch(plan.query, at);
    OutTile::prefetch(plan.d_out, at);
  }

  DEVICE void load(const QueryMajor& plan, Coordinates at, Barrier& done) {
    query.load(plan.query, at, done);
    d_out.load(plan.d_out, at, done);
  }

  DEVICE QueryTile& result() { return query; }
};

DEVICE void weigh(QueryWalk<Rows>& walk, KeyStep step, const RowStats (&stats)[2], float (&dots)[kKeyTile / 2],
                  u32 (&weights)[kKeyTile / 4]) {
  const Params& p = walk.p;
  const auto visible = Visible<kKeyTile>::prepare(p, dots, walk.lines, step.first_key, step.mixed, has_mark(stats),
                                                  [&](int i) { return walk.row(row_of(i)); });
  const auto weight = [&](int i, float bias) {
    const int row = row_of(i);
    return Pair::of(p, walk.lines[row], stats[row], dots[i], step.first_key + column_of(i), bias, visible[i]).weight;
  };
  walk.with_bias(step.first_key, [&](int i, float low_bias, float high_bias) {
    weights[i / 2] = pack<Element>(weight(i, low_bias), weight(i + 1, high_bias));
  });
}

DEVICE void consume(const Params& p, const QueryMajor& plan, QueryMajorShared<Rows>& shared, int consumer) {
  QueryWalk<Rows> walk{p, plan, shared, consumer};
  while (walk.next()) {
    RowStats stats[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto [batch, token, head] = walk.row(row);
      stats[row] = RowStats::load(p, RowStats::index(p, batch, head, min(token, p.padded_queries - 1)));
    }
    Stationary<QueryTile, (kRowsInRegisters > 0)> queries(walk.rows().query, 0);
    Stationary<OutTile, (kRowsInRegisters > 1)> d_outs(walk.rows().d_out, 0);
    float sums[kHeadWidth / 2] = {}, no_value_sums[kValueWidth / 2];
#pragma unroll 1
    for (int tile = 0; tile < walk.tiles; ++tile) {
      if (tile < walk.begin || tile >= walk.end) {
        walk.skip();
        continue;
      }
      shared.key_ring.await_full(walk.use);
      const KeyStep step = walk.step(tile);
      second_order_step<true, false>(
          p, queries, walk.keys(walk.use), d_outs, walk.values(walk.use), sums, no_value_sums,
          [&](float (&dots)[kKeyTile / 2], u32(&weights)[kKeyTile / 4]) {
            weigh(walk, step, stats, dots, weights);
            shared.value_ring.await_full(walk.use);
          },
          [&](int i) { return float2{stats[row_of(i)].delta, stats[row_of(i)].delta}; },
          [&] { shared.value_ring.release(walk.use); });
      queries.keep_alive(plan.zero), d_outs.keep_alive(plan.zero);
      await_products<0>(sums);
      walk.release_bias(walk.use);
      shared.key_ring.release(walk.use++);
    }
    walk.store(sums, {p.scale, p.scale});
  }
}

extern "C" __global__ __launch_bounds__(kThreads,
                                        1) void second_order_queries(const __grid_constant__ Params p,
                                                                     const __grid_constant__ QueryMajor plan) {
  run_query_major<Rows, consume>(p, plan);
}

}  // namespace jaxflash::cuda
