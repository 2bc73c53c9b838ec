// The few numbers per query from which the backward pass rebuilds that query's weights and their gradient.
#pragma once

#include "common/softmax.cuh"

namespace jaxflash::cuda {

// A row's maximum is subtracted apart from the log of its sum, where that costs little beside the other options.
// Otherwise the two are added up, and the rare row whose maximum is too large for that is marked.
inline constexpr bool kStatsHaveMax = !kFactoredScores;

// The part of L that a row's statistics leave out.
DEVICE float max_set_apart(float row_max) { return kStatsHaveMax || fabsf(row_max) > kModerateScore ? row_max : 0; }

// What the forward pass left of a query, which may be in the padding, and the cotangent of its L.
struct Residuals {
  float lse, max, d_lse;

  DEVICE static Residuals of(const Params& p, int batch, int query, int head) {
    const i64 row = row_index(p, batch, min(query, p.queries - 1), head);
    return {p.lse[row], p.row_max[row], p.d_lse ? p.d_lse[row] : 0};
  }
};

struct RowStats {
  float lse;    // in base 2. Plus infinity for padding and empty rows, so that their weights are zero
  float delta;  // sum(dO * O) - dL. Without kStatsHaveMax, its last bit marks a row whose `lse` lacks the maximum
  float max;    // with kStatsHaveMax only

  // `query` may be in the padding. `out_dot` is its sum(dO * O), which counts only inside the length.
  DEVICE static RowStats of(const Params& p, int batch, int query, const Residuals& residuals, float out_dot) {
    const auto [lse, max, d_lse] = residuals;
    const float apart = max_set_apart(max);
    float delta = (query < length<Side::kQuery>(p, batch) ? out_dot : 0) - d_lse;
    if constexpr (!kStatsHaveMax) delta = __uint_as_float(__float_as_uint(delta) & ~1u | (apart != 0));
    const bool empty = (query >= p.queries) | (lse == -infinity());
    return {empty ? infinity() : ((max - apart) + lse) * kLog2E, empty ? 0 : delta, empty ? 0 : apart};
  }

  DEVICE static bool is_marked(float delta) { return !kStatsHaveMax && __float_as_uint(delta) & 1; }

  DEVICE static i64 index(const Params& p, int batch, int head, int query) {
    return (i64(batch) * p.heads + head) * p.padded_queries + query;
  }

  DEVICE static RowStats load(const Params& p, i64 index) {
    return {p.stat_lse[index], p.stat_delta[index], kStatsHaveMax ? p.stat_max[index] : 0};
  }

  DEVICE void store(const Params& p, i64 index) const {
    p.stat_lse[index] = lse;
    p.stat_delta[index] = delta;
    if constexpr (kStatsHaveMax) p.stat_max[index] = max;
  }

  // The softmax weight of the sink. Here `max` is what was set apart, with or without kStatsHaveMax.
  DEVICE float sink_weight(float sink) const { return fast_exp2(fmaf(sink - max, kLog2E, -lse)); }

  // The softmax weight of a value from Line::score, and its logarithm in base 2. A marked row's values have been
  // through `recentre`.
  DEVICE float weight(const Params& p, float value) const { return fast_exp2(exponent(p, value)); }
  DEVICE float exponent(const Params& p, float value) const {
    return fmaf(kStatsHaveMax ? value - max : value, score_unit(p) * kLog2E, -lse);
  }
};

DEVICE float max_set_apart(const Params& p, QueryPlace place) {
  return max_set_apart(__ldg(p.row_max + row_index(p, place.batch, min(place.token, p.queries - 1), place.head)));
}

// Subtracts their maximum from the values of marked queries, if any lane `sees_mark`. place_of(i) is value i's query.
// The whole warp calls this.
template <int kValues, typename PlaceOf>
DEVICE void recentre(const Params& p, float (&values)[kValues], bool sees_mark, PlaceOf place_of) {
  if constexpr (!kStatsHaveMax) {
    if (__builtin_expect(!__any_sync(kAllLanes, sees_mark), true)) return;
    const float to_value = in_units(p, 1);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float max = max_set_apart(p, place_of(i)), centred = (whole_score(p, values[i]) - max) * to_value;
      values[i] = max == 0 ? values[i] : centred;
    }
  }
}

DEVICE bool has_mark(const RowStats (&stats)[2]) {
  return RowStats::is_marked(stats[0].delta) | RowStats::is_marked(stats[1].delta);
}

// The same for a fragment whose rows are queries. place_of(row) is a row's query.
template <int kValues, typename PlaceOf>
DEVICE void recentre(const Params& p, float (&values)[kValues], const RowStats (&stats)[2], PlaceOf place_of) {
  recentre(p, values, has_mark(stats), [&](int i) { return place_of(row_of(i)); });
}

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
    return RowStats::is_marked(delta) ? 0 : RowStats{lse, delta, max}.sink_weight(sink) * delta;
  };
  float d_sink = 0, d_scale = 0;
  bool sees_mark = false;
#pragma unroll kUnroll
  for (int query = 4 * lane_index(); p.d_sinks && query < p.padded_queries; query += 128) {
    const float4 lse = four(p.stat_lse, query), delta = four(p.stat_delta, query);
    const float4 max = kStatsHaveMax ? four(p.stat_max, query) : float4{};
    d_sink -= (share(lse.x, delta.x, max.x) + share(lse.y, delta.y, max.y)) +
              (share(lse.z, delta.z, max.z) + share(lse.w, delta.w, max.w));
    sees_mark |= RowStats::is_marked(delta.x) | RowStats::is_marked(delta.y) | RowStats::is_marked(delta.z) |
                 RowStats::is_marked(delta.w);
  }
  if (__any_sync(kAllLanes, sees_mark)) {
#pragma unroll 1
    for (int query = lane_index(); query < p.queries; query += 32) {
      RowStats stats = RowStats::load(p, head * p.padded_queries + query);
      stats.max = p.row_max[row_index(p, u32(head) / p.heads, query, u32(head) % p.heads)];
      if (RowStats::is_marked(stats.delta)) d_sink -= stats.sink_weight(sink) * stats.delta;
    }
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
