// How the forward kernels hold their queries, and turn their sums into results.
#pragma once

#include "common/task_rows.cuh"
#include "sm90/query_major.cuh"

namespace jaxflash::cuda {

using QueryTile = Tile<64, kHeadWidth>;
using OutTile = Tile<64, kValueWidth>;
using OutSums = float[Slice<kValueSize>::kWidth / 2];

union Rows {
  static constexpr bool kHasResult = !kTasks;  // a box of the copy engine would overrun a task's last token
  static constexpr int kLoadedSlabs = QueryTile::kSlabs;
  QueryTile query;
  OutTile out;

  DEVICE static void prefetch_stats(const Params&, int, int, int, int) {}
  DEVICE static void prefetch(const QueryMajor& plan, Coordinates at) { QueryTile::prefetch(plan.query, at); }
  DEVICE void load(const QueryMajor& plan, Coordinates at, Barrier& done) { query.load(plan.query, at, done); }
  DEVICE OutTile& result() { return out; }
};

// All that finishing the rows takes but their output, so that it can be found while the last product runs. Even lanes
// work on their first row and odd lanes on their second, which halves the instructions.
class RowEnding {
 public:
  DEVICE RowEnding(const QueryWalk<Rows>& walk, const Softmax& softmax) : row_(walk.row(is_odd())) {
    const bool odd = is_odd();
    const float sink = sink_of(walk.p, row_.batch, row_.head);
    float sum = odd ? softmax.sum[1] : softmax.sum[0];
    sum += __shfl_xor_sync(kAllLanes, odd ? softmax.sum[0] : softmax.sum[1], 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    result_ = Softmax::finish(walk.p, odd ? softmax.pivot[1] : softmax.pivot[0], sum, sink);
    const float other_factor = __shfl_xor_sync(kAllLanes, result_.factor, 1);
    factors_[0] = odd ? other_factor : result_.factor;
    factors_[1] = odd ? result_.factor : other_factor;
    pin(factors_);
  }

  DEVICE void store(QueryWalk<Rows>& walk, const OutSums& out) const {
    const Params& p = walk.p;
    walk.store(out, factors_);
    // After the store, whose fence would wait for this.
    if (row_.token < p.queries && lane_index() % 4 < 2 && own_slice() == 0)
      store_residuals(p, row_index(p, row_.batch, row_.token, row_.head), result_);
    __syncwarp();  // lets the compiler keep the walk in uniform registers
  }

 private:
  DEVICE static bool is_odd() { return lane_index() % 2; }

  QueryPlace row_;
  RowResult result_;
  float factors_[2];
};

// Stores the rows of a task straight from the registers, and moves on.
DEVICE void store_task(QueryWalk<Rows>& walk, const Softmax& softmax, const OutSums& out) {
  if (walk.own_tokens() > 0) {
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const QueryPlace row = walk.row(index);
      store_task_row(walk.p, walk.plan.tasks, walk.task(), row.token, row.head, softmax, out, index, own_slice());
    }
  }
  walk.finish();
}

}  // namespace jaxflash::cuda
