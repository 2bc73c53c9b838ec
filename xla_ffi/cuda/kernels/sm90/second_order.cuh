// How the gradients of a tile change along a direction, while O, L and dO stay as they are:
//
//   dS = P * (dP - delta)      tdS = P * (tS * (dP - delta) + dO tV')
//   tdQ = tdS K + dS tK        tdK = tdS' Q + dS' tQ        tdV = (P * tS)' dO
//
// Queries and keys play the same part in this, so one step serves the kernels of both. Scores must be linear in the
// dot products.
#pragma once

#include "common/score_gradient.cuh"
#include "sm90/moving.cuh"

namespace jaxflash::cuda {

static_assert(kPlainScale && !kHasSoftcap && !kHasDropout);

// `rows` and `columns` are the queries and keys in either order. `value_rows` and `value_columns` are dO and V in the
// same order. weigh(dots, weights) rounds the weights, and deltas(i) gives those of values i and i + 1.
//
// With kWantsRows, `sums` gets the rows' tdQ or tdK, short of the scale. With kWantsValues, `value_sums` gets tdV. The
// products of `value_columns` with the rows are done when `release()` is called, and the last ones are left in flight.
//
// Two accumulators hold all four tiles of scores in turn, which leaves room for both sums at a head size of 128.
template <bool kWantsRows, bool kWantsValues, typename Rows, typename Columns, typename ValueRows,
          typename ValueColumns, typename Weigh, typename Deltas, typename Release>
DEVICE void second_order_step(const Params& p, const Rows& rows, const Columns& columns, const ValueRows& value_rows,
                              const ValueColumns& value_columns, float (&sums)[kHeadWidth / 2],
                              float (&value_sums)[kValueWidth / 2], Weigh weigh, Deltas deltas, Release release) {
  constexpr int kValues = Columns::kRows / 2;
  constexpr bool kNeedsExcess = kWantsRows && kDotsMove, kAddsValues = kWantsValues && kDotsMove;
  constexpr bool kAddsTangents = kWantsRows && Columns::kMoves;
  float product[kValues], moved[kValues];
  u32 weights[kValues / 2], t_weights[kValues / 2], d_dots[kValues / 2];
  begin_products();
  rows.times_transpose(product, columns);
  commit_products();
  multiply_moving(moved, rows, columns);
  commit_products();
  await_products<1>(product);
  weigh(product, weights);

  if constexpr (kNeedsExcess) {
    begin_products(weights, product);
    value_rows.times_transpose(product, value_columns);
    commit_products();
  }
  await_products<0>(weights);
  if constexpr (kNeedsExcess) pin(product);
  if constexpr (kDotsMove) {
    pin(moved);
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const float2 weight = unpack<Element>(weights[i / 2]);
      const float low = moved[i] * p.scale, high = moved[i + 1] * p.scale;
      if constexpr (kAddsValues) t_weights[i / 2] = pack<Element>(weight.x * low, weight.y * high);
      if constexpr (kNeedsExcess) {
        const float2 delta = deltas(i), excess{product[i] - delta.x, product[i + 1] - delta.y};
        d_dots[i / 2] = pack<Element>(weight.x * excess.x, weight.y * excess.y);
        moved[i] = low * excess.x, moved[i + 1] = high * excess.y;
      }
    }
  }

  if constexpr (kNeedsExcess) pin(moved);
  if constexpr (kAddsValues) pin(t_weights), pin(value_sums);
  if constexpr (kAddsTangents) pin(d_dots), pin(sums);
  begin_products();
  if constexpr (kWantsRows) multiply_moving<kDotsMove>(moved, value_rows, value_columns);
  commit_products();
  if constexpr (kAddsValues) multiply_add(value_sums, t_weights, value_columns);
  if constexpr (kAddsTangents) multiply_add(sums, d_dots, columns.tangent());
  commit_products();
  if constexpr (kWantsRows) {
    await_products<1>(moved, weights);
    release();
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const float2 weight = unpack<Element>(weights[i / 2]);
      weights[i / 2] = pack<Element>(weight.x * moved[i], weight.y * moved[i + 1]);
    }
    begin_products(weights);
    multiply_add(sums, weights, columns);
    commit_products();
  }
}

}  // namespace jaxflash::cuda
