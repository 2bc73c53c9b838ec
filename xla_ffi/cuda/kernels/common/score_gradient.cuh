// From a dot product to the gradient of its score, for every backward kernel.
//
// With kFactoredScores, a fragment of dot products first goes through `factor_scores`, `hide` and `recentre` in place.
// Other scores are made one at a time, here.
#pragma once

#include "common/dropout.cuh"
#include "common/row_stats.cuh"

namespace jaxflash::cuda {

// One query and key, as the backward pass rebuilds them.
struct Pair {
  float weight;  // before dropout; zero if the pair is hidden
  float slope;   // as in Score
  Modified<kTerms> modified;

  // With kFactoredScores, `x` is the score's value, and only a `score_mod` needs any more of the pair: its column.
  template <Side kSide>
  DEVICE static Pair of(const Params& p, const Line<kSide>& line, const RowStats& stats, float x, Column column,
                        float bias, bool is_visible) {
    if constexpr (kFactoredScores) return {stats.weight(p, x), line.slope_at(x), line.mod(p, 0, 0, column)};
    const Score score = line.score(p, x, column, bias);
    const float exponent = stats.exponent(p, score.value), weight = fast_exp2(is_visible ? exponent : -infinity());
    const bool has_slope = kHasScoreMod ? weight != 0 : is_visible || !kHasSoftcap;
    return {weight, has_slope ? score.slope : 0, score.modified};
  }

  // From the gradient of the score, which is that of the bias too unless a `score_mod` comes between them.
  DEVICE float d_bias(float d_score) const { return kHasScoreMod && weight != 0 ? d_score * modified.slope : d_score; }

  // What turns `weight_excess` into the gradient of the dot product, but for `dot_factor`.
  template <Side kSide>
  DEVICE float factor(const Line<kSide>& line) const {
    return kPlainScale ? weight * slope : weight * slope * line.scale;
  }
};

// How far a weight's gradient exceeds the row's mean, `delta`. Times the weight, this is the score's gradient.
// `d_dropped` is the product of dO and V: the gradient of what dropout left of the weight.
DEVICE float weight_excess(const Params& p, float d_dropped, bool is_kept, float delta) {
  return kHasDropout ? fmaf(is_kept ? d_dropped : 0, p.keep_scale, -delta) : d_dropped - delta;
}

// What is left to multiply the gradients of queries and keys by, and those of values.
DEVICE float dot_factor(const Params& p) { return kPlainScale ? p.scale : 1; }
DEVICE float weight_factor(const Params& p) { return kHasDropout ? p.keep_scale : 1; }

// Which values of a fragment of N columns are visible, for `Pair::of`.
template <int N>
struct Visible {
  RowBits<N> rows[2];

  // Does all that comes before `Pair::of`. The last two arguments are those of `recentre`. The whole warp calls this.
  template <Side kSide, typename PlaceOf>
  DEVICE static Visible prepare(const Params& p, float (&dots)[N / 2], const Line<kSide> (&lines)[2], int first,
                                bool mixed, bool sees_mark, PlaceOf place_of) {
    if constexpr (!kFactoredScores)
      return {lines[0].template visible<N>(p, first, mixed), lines[1].template visible<N>(p, first, mixed)};
    factor_scores<N>(p, dots, lines, first);
    // Most tiles need neither, and pay for one branch.
    if (!__all_sync(kAllLanes, sees_all<N>(lines, first, mixed) & !sees_mark)) {
      hide<N>(p, dots, lines, first, mixed);
      recentre(p, dots, sees_mark, place_of);
    }
    return {RowBits<N>::all(), RowBits<N>::all()};
  }

  DEVICE bool operator[](int i) const { return rows[row_of(i)][rank_of(i)]; }
};

}  // namespace jaxflash::cuda
