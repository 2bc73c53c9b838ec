// How the forward kernels hold their queries, and turn their sums into results.
#pragma once

#include "sm90/query_major.cuh"

namespace jaxflash::cuda {

using QueryTile = Tile<64, kHeadWidth>;
using OutTile = Tile<64, kValueWidth>;

union Rows {
  static constexpr int kLoadedSlabs = QueryTile::kSlabs;
  QueryTile query;
  OutTile out;

  DEVICE static void prefetch(const Params&, int, int, int, int) {}
  DEVICE void load(const QueryMajor& plan, Coordinates at, Barrier& done) { query.load(plan.query, at, done); }
  DEVICE OutTile& result() { return out; }
};

DEVICE void finish_rows(QueryWalk<Rows>& walk, const Softmax& softmax, const float (&out)[kValueWidth / 2]) {
  const Params& p = walk.p;
  const QueryWalk<Rows>::Row rows[] = {walk.row(0), walk.row(1)};
  const float sinks[] = {sink_of(p, rows[0].batch, rows[0].head), sink_of(p, rows[1].batch, rows[1].head)};
  const RowResult results[] = {softmax.finish(p, 0, sinks[0]), softmax.finish(p, 1, sinks[1])};
  walk.store(out, {results[0].factor, results[1].factor});

  // After the store, whose fence would wait for these.
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    const auto [batch, token, head] = rows[index];
    if (token < p.queries && lane_index() % 4 == 0) store_residuals(p, row_index(p, batch, token, head), results[index]);
  }
}

}  // namespace jaxflash::cuda
