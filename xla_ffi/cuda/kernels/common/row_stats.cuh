// The few numbers per query from which the backward pass rebuilds that query's weights and their gradient.
#pragma once

#include "common/softmax.cuh"

namespace jaxflash::cuda {

// Keeps a finite logit finite: an empty row's L is its sink, which may be finfo.min.
DEVICE float to_base2(float logit) { return __fmul_rn(logit, logit < -kFloatMax / 2 ? 1 : kLog2E); }

struct RowStats {
  float lse;    // in base 2. Plus infinity for padding and empty rows, so that their weights are zero
  float delta;  // sum(dO * O) - dL
  float max;    // with a bias only

  // `query` may be in the padding. `out_dot` is its sum(dO * O), which counts only inside the length.
  DEVICE static RowStats of(const Params& p, int batch, int query, int head, float out_dot) {
    const i64 row = row_index(p, batch, min(query, p.queries - 1), head);
    const float lse = p.lse[row], max = kHasBias ? p.row_max[row] : 0, d_lse = p.d_lse ? p.d_lse[row] : 0;
    const float delta = (query < length<Side::kQuery>(p, batch) ? out_dot : 0) - d_lse;
    const bool empty = (query >= p.queries) | (lse == -infinity());
    return {empty ? infinity() : to_base2(lse), empty ? 0 : delta, empty ? 0 : max};
  }

  DEVICE static i64 index(const Params& p, int batch, int head, int query) {
    return (i64(batch) * p.heads + head) * p.padded_queries + query;
  }

  DEVICE static RowStats load(const Params& p, i64 index) {
    return {p.stat_lse[index], p.stat_delta[index], kHasBias ? p.stat_max[index] : 0};
  }

  DEVICE void store(const Params& p, i64 index) const {
    p.stat_lse[index] = lse;
    p.stat_delta[index] = delta;
    if constexpr (kHasBias) p.stat_max[index] = max;
  }

  // The softmax weight of the sink.
  DEVICE float sink_weight(float sink) const { return fast_exp2(to_base2(sink - max) - lse); }

  // The softmax weight of a value from Line::score, and its logarithm in base 2.
  DEVICE float weight(const Params& p, float score) const { return fast_exp2(exponent(p, score)); }
  DEVICE float exponent(const Params& p, float score) const {
    return fmaf(kHasBias ? score - max : score, kPlainScores ? p.scale * kLog2E : kLog2E, -lse);
  }
};

// The sum of products of two 16-byte vectors of Element.
DEVICE float vector_dot(uint4 a, uint4 b) {
  const u32 left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kSame<Element, float>) {
      sum = fmaf(__uint_as_float(left[i]), __uint_as_float(right[i]), sum);
    } else {
      const float2 x = unpack<Element>(left[i]), y = unpack<Element>(right[i]);
      sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
    }
  }
  return sum;
}

// Sums one head's gradients of the sink and the scale over its rows, in a fixed order. The whole warp calls this.
template <int kUnroll>
DEVICE void sum_head_gradients(const Params& p, i64 head) {
  const float sink = p.d_sinks ? p.sinks[head] : 0;
  const auto four = [&](const float* stat, int query) {
    return *reinterpret_cast<const float4*>(stat + head * p.padded_queries + query);
  };
  const auto share = [&](float lse, float delta, float max) {
    return RowStats{lse, delta, max}.sink_weight(sink) * delta;
  };
  float d_sink = 0, d_scale = 0;
#pragma unroll kUnroll
  for (int query = 4 * lane_index(); p.d_sinks && query < p.padded_queries; query += 128) {
    const float4 lse = four(p.stat_lse, query), delta = four(p.stat_delta, query);
    const float4 max = kHasBias ? four(p.stat_max, query) : float4{};
    d_sink -= (share(lse.x, delta.x, max.x) + share(lse.y, delta.y, max.y)) +
              (share(lse.z, delta.z, max.z) + share(lse.w, delta.w, max.w));
  }
  if constexpr (!kPlainScale) {
#pragma unroll 4
    for (int query = lane_index(); p.d_scales && query < p.queries; query += 32)
      d_scale += p.stat_d_scale[head * p.padded_queries + query];
  }
  d_sink = warp_sum(d_sink), d_scale = warp_sum(d_scale);
  if (lane_index() != 0) return;
  if (p.d_sinks) p.d_sinks[head] = d_sink;
  if (p.d_scales) p.d_scales[head] = d_scale * p.scale;
}

}  // namespace jaxflash::cuda
