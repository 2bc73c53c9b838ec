// The gradients that belong to queries, on Hopper: dQ, and those of the bias, the scale and a `score_mod`'s arrays.
//
// dQ stays in registers until it is whole, so it needs no float32 buffer and its sums have a fixed order. With
// kWritesStats this kernel also finds the row statistics, which saves a pass over dO.
#include "common/score_gradient.cuh"
#include "functions/captured_sums.cuh"
#include "sm90/parcel.cuh"
#include "sm90/query_major.cuh"

namespace jaxflash::cuda {

using QueryTile = Tile<64, kHeadWidth>;
using OutTile = Tile<64, kValueWidth>;

struct Rows {
  static constexpr bool kHasResult = kWantsQuery;
  static constexpr int kOutTiles = kWritesStats ? 2 : 1;
  static constexpr int kLoadedSlabs = QueryTile::kSlabs + kOutTiles * OutTile::kSlabs;
  QueryTile query;
  OutTile outs[kOutTiles];  // dO, then O

  DEVICE static void prefetch_stats(const Params& p, int batch, int head, int token, int tokens) {
#pragma unroll 1
    for (int query = token + lane_index(); kWritesStats && query < min(token + tokens, p.queries); query += 32)
      prefetch_to_l2(p.lse + row_index(p, batch, query, head)),
          prefetch_to_l2(p.row_max + row_index(p, batch, query, head));
  }

  DEVICE static void prefetch(const QueryMajor& plan, Coordinates at) {
    QueryTile::prefetch(plan.query, at);
    OutTile::prefetch(plan.d_out, at);
    if constexpr (kWritesStats) OutTile::prefetch(plan.out, at);
  }

  DEVICE void load(const QueryMajor& plan, Coordinates at, Barrier& done) {
    query.load(plan.query, at, done);
    outs[0].load(plan.d_out, at, done);
    if constexpr (kWritesStats) outs[kOutTiles - 1].load(plan.out, at, done);
  }

  DEVICE QueryTile& result() { return query; }
};

DEVICE void find_stats(const QueryWalk<Rows>& walk, RowStats (&stats)[2]) {
  const Params& p = walk.p;
  float dots[2] = {};
  Residuals residuals[2];
  if constexpr (kWritesStats) {
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const auto [batch, token, head] = walk.row(index);
      residuals[index] = Residuals::of(p, batch, token, head);
    }
    add_row_dots(dots, walk.rows().outs[0], walk.rows().outs[Rows::kOutTiles - 1], 0);
  }
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    const auto [batch, token, head] = walk.row(index);
    const i64 at = RowStats::index(p, batch, head, min(token, p.padded_queries - 1));
    if constexpr (kWritesStats) {
      stats[index] = RowStats::of(p, batch, token, residuals[index], quad_sum(dots[index]));
      if (token < p.padded_queries && lane_index() % 4 == 0) stats[index].store(p, at);
    } else {
      stats[index] = RowStats::load(p, at);
    }
  }
}

// Warpgroups that share their rows make one of a tile's two products each, and swap the results.
template <int kValues>
DEVICE void share_products(QueryWalk<Rows>& walk, float (&dots)[kValues], float (&d_weights)[kValues]) {
  // Tiles take turns between two pairs of parcels, so that one barrier is enough.
  auto& parcels = walk.shared.template spare<Parcel<float, kValues>[2][2]>()[walk.use % 2];
  if (uniform(own_slice()) == 0) {
    begin_products();
    multiply_by_transpose(dots, walk.rows().query, 0, walk.keys(walk.use));
    commit_products();
    await_products<0>(dots);
    parcels[0].put(dots);
    named_sync(1, 256);
    parcels[1].get(d_weights);
  } else {
    begin_products();
    multiply_by_transpose(d_weights, walk.rows().outs[0], 0, walk.values(walk.use));
    commit_products();
    await_products<0>(d_weights);
    parcels[1].put(d_weights);
    named_sync(1, 256);
    parcels[0].get(dots);
  }
}

// The gradient of a tile's dot products, less the factor `scale`. The products for `dots` and `d_weights` are in
// flight.
DEVICE void differentiate(QueryWalk<Rows>& walk, KeyStep step, const RowStats (&stats)[2], float (&dots)[kKeyTile / 2],
                          float (&d_weights)[kKeyTile / 2], u32 (&d_dots)[kKeyTile / 4], float (&d_scale)[2],
                          OpenSums& open_sums) {
  const Params& p = walk.p;
  const int key = step.first_key;
  const auto kept = Kept<kKeyTile>::of_one_head(p, walk.lines, key);
  const auto excess = [&](int i) { return weight_excess(p, d_weights[i], kept[i], stats[row_of(i)].delta); };
  const auto prepare = [&] {
    return Visible<kKeyTile>::prepare(p, dots, walk.lines, key, step.mixed, has_mark(stats),
                                      [&](int i) { return walk.row(row_of(i)); });
  };
  FragmentSums<kKeyTile, Side::kQuery> captured(p, open_sums, walk.lines, key);
  const bool adds_up = own_slice() == 0;  // since both slices find the same scores

  if constexpr (kFactoredScores) {
    await_products<1>(dots);
    prepare();
#pragma unroll
    for (int i = 0; i < kKeyTile / 2; ++i) {
      const auto& line = walk.lines[row_of(i)];
      dots[i] = Pair::of(p, line, stats[row_of(i)], dots[i], 0, 0, true).factor(line);
    }
    pin(dots);
    await_products<0>(d_weights);
    walk.shared.value_ring.release(walk.use);
#pragma unroll
    for (int i = 0; i < kKeyTile / 2; i += 2)
      d_dots[i / 2] = pack<Element>(dots[i] * excess(i), dots[i + 1] * excess(i + 1));
#pragma unroll
    for (int i = 0; kWantsCaptured && i < kKeyTile / 2; ++i)
      if (adds_up) captured.add(i, dots[i] * excess(i));
  } else {
    const auto visible = prepare();
    await_products<0>(dots, d_weights);
    walk.shared.value_ring.release(walk.use);
    walk.with_bias(key, [&](int first, float low_bias, float high_bias) {
      const int row = row_of(first);
      const auto& line = walk.lines[row];
      float d_scaled[2];
#pragma unroll
      for (int i = first; i < first + 2; ++i) {
        const Column column(key, i);
        const Pair pair = Pair::of(p, line, stats[row], dots[i], column, i == first ? low_bias : high_bias, visible[i]);
        const float d_score = pair.weight * excess(i);
        d_scaled[i % 2] = d_score * pair.slope;
        // A hidden score may be of a row that the packing left over, whose products are of stale memory.
        if (kWantsBias && visible[i] && adds_up)
          atomic_add(p.d_bias + line.bias_index(p, column), pair.d_bias(d_score));
        if (adds_up) captured.add(i, pair.modified, d_score);
        if constexpr (kWantsScale) d_scale[row] = fmaf(d_scaled[i % 2], dots[i], d_scale[row]);
      }
      d_dots[first / 2] = pack<Element>(d_scaled[0], d_scaled[1]);
    });
    if constexpr (kBiasStages && !kWantsQuery) fence_async_proxy(), __syncwarp();
  }
  captured.finish();
}

DEVICE void consume(const Params& p, const QueryMajor& plan, QueryMajorShared<Rows>& shared, int consumer) {
  QueryWalk<Rows> walk{p, plan, shared, consumer / kSlices};
  while (walk.next()) {
    RowStats stats[2];
    find_stats(walk, stats);
    float d_query[Slice<kHeadSize>::kWidth / 2] = {}, d_scale[2] = {};
    OpenSums open_sums;
    Stationary<QueryTile, (kHeldColumns > 0), kHeldColumns> queries(walk.rows().query, 0);
#pragma unroll 1
    for (int tile = 0; tile < walk.tiles; ++tile) {
      if (tile < walk.begin || tile >= walk.end) {
        walk.skip();
        continue;
      }
      float dots[kKeyTile / 2], d_weights[kKeyTile / 2];
      u32 d_dots[kKeyTile / 4];
      shared.key_ring.await_full(walk.use);
      shared.value_ring.await_full(walk.use);
      const KeyStep step = walk.step(tile);
      if constexpr (kSlices == 1) {
        begin_products();
        queries.times_transpose(dots, walk.keys(walk.use));
        commit_products();
        multiply_by_transpose(d_weights, walk.rows().outs[0], 0, walk.values(walk.use));
        commit_products();
      } else {
        share_products(walk, dots, d_weights);
      }
      differentiate(walk, step, stats, dots, d_weights, d_dots, d_scale, open_sums);
      if constexpr (kWantsQuery) {
        begin_products(d_dots, d_query);
        multiply_add(d_query, d_dots, walk.keys(walk.use).slice(consumer % kSlices));
        commit_products();
        queries.keep_alive(plan.zero);
        await_products<0>(d_query);
      }
      walk.release_bias(walk.use);
      shared.key_ring.release(walk.use++);
    }

    open_sums.close_all(p);
    if constexpr (kWantsScale) {
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        const auto [batch, token, head] = walk.row(index);
        const float sum = quad_sum(d_scale[index]);
        if (token < p.queries && lane_index() % 4 == 0) p.stat_d_scale[RowStats::index(p, batch, head, token)] = sum;
      }
    }
    if constexpr (kWantsQuery) {
      walk.store(d_query, {walk.lines[0].scale, walk.lines[1].scale});
    } else {
      walk.finish();
    }
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void backward_queries(const __grid_constant__ Params p,
                                                                           const __grid_constant__ QueryMajor plan) {
  run_query_major<Rows, consume>(p, plan);
}

}  // namespace jaxflash::cuda
