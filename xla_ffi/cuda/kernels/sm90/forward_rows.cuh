// How the forward kernels hold their queries, and turn their sums into results.
#pragma once

#include "sm90/query_major.cuh"

namespace jaxflash::cuda {

using QueryTile = Tile<64, kHeadWidth>;
using OutTile = Tile<64, kValueWidth>;

union Rows {
  static constexpr bool kHasResult = true;
  static constexpr int kLoadedSlabs = QueryTile::kSlabs;
  QueryTile query;
  OutTile out;

  DEVICE static void prefetch_stats(const Params&, int, int, int, int) {}
  DEVICE static void prefetch(const QueryMajor& plan, Coordinates at) { QueryTile::prefetch(plan.query, at); }
  DEVICE void load(const QueryMajor& plan, Coordinates at, Barrier& done) { query.load(plan.query, at, done); }
  DEVICE OutTile& result() { return out; }
};

// Even lanes finish their first row and odd lanes their second, which halves the instructions.
DEVICE void finish_rows(QueryWalk<Rows>& walk, const Softmax& softmax, const float (&out)[kValueWidth / 2]) {
  const Params& p = walk.p;
  const bool odd = lane_index() % 2;
  const auto [batch, token, head] = walk.row(odd);
  const float sink = sink_of(p, batch, head);
  float sum = odd ? softmax.sum[1] : softmax.sum[0];
  sum += __shfl_xor_sync(kAllLanes, odd ? softmax.sum[0] : softmax.sum[1], 1);
  sum += __shfl_xor_sync(kAllLanes, sum, 2);
  const RowResult result = Softmax::finish(p, odd ? softmax.reference[1] : softmax.reference[0], sum, sink);
  const float other_factor = __shfl_xor_sync(kAllLanes, result.factor, 1);
  walk.store(out, {odd ? other_factor : result.factor, odd ? result.factor : other_factor});

  // After the store, whose fence would wait for this.
  if (token < p.queries && lane_index() % 4 < 2) store_residuals(p, row_index(p, batch, token, head), result);
  __syncwarp();  // lets the compiler keep the walk in uniform registers
}

}  // namespace jaxflash::cuda
