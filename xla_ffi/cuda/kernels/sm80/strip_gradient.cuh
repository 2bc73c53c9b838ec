// The gradients of the pairs in a strip of 16 rows of either side.
#pragma once

#include "common/score_gradient.cuh"
#include "sm80/tile.cuh"

namespace jaxflash::cuda::sm80 {

// All that the backward pass needs of one query and key. Everything is zero if the pair is hidden.
struct PairGradient {
  float weight;  // after dropout, but without its factor
  float d_bias;
  float d_dot;  // but for `dot_factor`
  float d_scale;
  float d_score;
  Modified<kTerms> modified;
};

// `dots` have been through `factor_scores`, `hide` and `recentre`, and `d_weights` are the products of dO and V.
// stats(i) gives the statistics of value i's query, and bias(i) its bias. Calls emit(i, low, high) with the gradients
// of values i and i + 1.
template <int N, Side kSide, typename Stats, typename Bias, typename Emit>
DEVICE void differentiate(const Params& p, const Line<kSide> (&lines)[2], int first, const float (&dots)[N / 2],
                          const float (&d_weights)[N / 2], Stats stats, Bias bias, Emit emit) {
  // A block of keys visits one head at a time.
  const auto kept =
      kSide == Side::kKey ? Kept<N>::of_one_head(p, lines, first) : Kept<N>::of_any_heads(p, lines, first);
  const auto gradient = [&](int i) {
    const Line<kSide>& line = lines[row_of(i)];
    const RowStats row = stats(i);
    const Column column(first, i);
    const bool is_visible = kFactoredScores || dots[i] != -infinity();
    const float dot = is_visible ? dots[i] : 0;
    const Pair pair = Pair::of(p, line, row, dot, column, bias(i), is_visible);
    const float excess = weight_excess(p, d_weights[i], kept[i], row.delta), d_score = pair.weight * excess;
    return PairGradient{kept[i] ? pair.weight : 0,
                        pair.d_bias(d_score),
                        pair.factor(line) * excess,
                        d_score * pair.slope * dot,
                        d_score,
                        pair.modified};
  };
#pragma unroll
  for (int i = 0; i < N / 2; i += 2) emit(i, gradient(i), gradient(i + 1));
}

// The same, reading the bias from memory.
template <int N, Side kSide, typename Stats, typename Emit>
DEVICE void differentiate(const Params& p, const Line<kSide> (&lines)[2], int first, const float (&dots)[N / 2],
                          const float (&d_weights)[N / 2], Stats stats, Emit emit) {
  const auto bias = [&](int i) { return lines[row_of(i)].bias(p, Column(first, i)); };
  differentiate<N>(p, lines, first, dots, d_weights, stats, bias, emit);
}

}  // namespace jaxflash::cuda::sm80
