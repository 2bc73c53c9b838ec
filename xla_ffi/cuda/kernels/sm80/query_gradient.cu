// The gradients of the queries and of a traced scale, in a fixed order: a block owns query rows and walks the keys.
#include "sm80/key_stream.cuh"
#include "sm80/strip_gradient.cuh"

namespace jaxflash::cuda::sm80 {

using QueryTile = Tile<kQueries, kHeadWidth>;
using DOutTile = Tile<kQueries, kValueWidth>;
using QuerySlice = Slice<kHeadSize>;
static_assert(QueryTile::kBytes + DOutTile::kBytes + KeyStream<false>::kBytes == kSharedBytes);

extern "C" __global__ __launch_bounds__(kThreads, 1) void query_gradient(const __grid_constant__ Params p,
                                                                         Order order) {
  const QueryBlock block = QueryBlock::last_first(p, order);
  const QueryTile queries{shared_address(dynamic_shared_memory())};
  const DOutTile d_out{queries.end()};
  KeyStream<false> stream(p, block, d_out.end(), [&] {
    block.fetch<kHeadSize>(p, queries, p.query);
    block.fetch<kValueSize>(p, d_out, p.d_out);
  });
  stream.await_own();
  queries.settle();
  d_out.settle();

  const QueryLines lines(block.describe(p));
  RowStats stats[kStrips][2];
  block.for_own_rows(p, [&](int strip, int half, QueryRow row) {
    stats[strip][half] = RowStats::load(p, RowStats::index(p, block.batch, row.head, min(row.token, p.queries - 1)));
  });

  float d_query[kStrips][QuerySlice::kWidth / 2] = {}, d_scale[kStrips][2] = {};
  for (; stream.more(); stream.advance()) {
    float d_weights[kStrips][kKeys / 2] = {}, dots[kStrips][kKeys / 2] = {};
    const auto values = stream.take_values();
    multiply<Over::kHead, kValueSize>(d_weights, View<DOutTile>{d_out, block.first_of_warp()}.left(),
                                      values.right_transposed());
    const auto keys = stream.take_keys();
    multiply<Over::kHead, kHeadSize>(dots, View<QueryTile>{queries, block.first_of_warp()}.left(),
                                     keys.right_transposed());
    lines.prepare<kKeys>(p, dots, stream.first_key(), stream.mixed(), block.describe(p));
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      recentre(p, dots[strip], stats[strip], [&](int half) {
        const QueryRow row = block.row(p, block.first_of_warp() + 16 * strip + 8 * half + anew(lane_index()) / 4);
        return QueryPlace{block.batch, row.token, row.head};
      });
    }

    Operand d_dots[kStrips][kKeys / 16];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      differentiate<kKeys>(
          p, lines.of_strip[strip], stream.first_key(), dots[strip], d_weights[strip],
          [&](int i) { return stats[strip][row_of(i)]; },
          [&](int i, const PairGradient& low, const PairGradient& high) {
            d_dots[strip][i / 8].set(i, low.d_dot, high.d_dot);
            if constexpr (kWantsScale) d_scale[strip][row_of(i)] += low.d_scale + high.d_scale;
          });
    }
    if constexpr (kWantsQuery)
      multiply<Over::kTokens, kKeys>(
          d_query, [&](int strip, int k) { return d_dots[strip][k]; },
          keys.shifted<QuerySlice::kSecondStart>(own_slice()).right());
  }

  block.for_own_rows(p, [&](int strip, int half, QueryRow row) {
    if constexpr (kWantsQuery)
      QuerySlice::store(block.destination<kHeadSize>(p, p.d_query, row), d_query[strip], half, dot_factor(p),
                        own_slice());
    if constexpr (kWantsScale) {
      const float sum = quad_sum(d_scale[strip][half]);
      if (row.token < p.queries && lane_index() % 4 == 0)
        p.stat_d_scale[RowStats::index(p, block.batch, row.head, row.token)] = sum;
    }
  });
}

}  // namespace jaxflash::cuda::sm80
