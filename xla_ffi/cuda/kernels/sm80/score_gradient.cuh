// From dot products to the gradient of the scores, for a strip of 16 rows of either side.
#pragma once

#include "common/row_stats.cuh"
#include "sm80/tile.cuh"

namespace jaxflash::cuda::sm80 {

// All that the backward pass needs of one query and key. Everything is zero if the pair is hidden.
struct PairGradient {
  float weight;   // after dropout, but without its factor
  float d_score;  // which is also the gradient of the bias
  float d_dot;    // but for `dot_factor`
  float d_scale;
};

// What is left to multiply the gradients of queries and keys by, and those of values.
DEVICE float dot_factor(const Params& p) { return kPlainScale ? p.scale : 1; }
DEVICE float weight_factor(const Params& p) { return kHasDropout ? p.keep_scale : 1; }

// `dots` have been through `hide`, and `d_weights` are the products of dO and V. stats(i) gives the statistics of value
// i's query. Calls emit(i, low, high) with the gradients of values i and i + 1.
template <int N, Side kSide, typename Stats, typename Emit>
DEVICE void differentiate(const Params& p, const Line<kSide> (&lines)[2], int first, const float (&dots)[N / 2],
                          const float (&d_weights)[N / 2], Stats stats, Emit emit) {
  const RowBits<N> kept[] = {lines[0].template kept<N>(p, first), lines[1].template kept<N>(p, first)};
  const auto gradient = [&](int i) {
    const Line<kSide>& line = lines[row_of(i)];
    const RowStats row = stats(i);
    const int column = first + column_of(i);
    // A plain score of minus infinity gives a weight of zero by itself.
    const bool hidden = !kPlainScores && dots[i] == -infinity(), is_kept = kept[row_of(i)][rank_of(i)];
    const float dot = hidden ? 0 : dots[i];
    const Score score = line.score(p, dot, column, line.bias(p, column));
    const float weight = hidden ? 0 : row.weight(p, score.value);
    const float d_score = weight * ((is_kept ? d_weights[i] * weight_factor(p) : 0) - row.delta);
    const float d_scaled = d_score * score.slope;
    return PairGradient{is_kept ? weight : 0, d_score, kPlainScale ? d_scaled : d_scaled * line.scale, d_scaled * dot};
  };
#pragma unroll
  for (int i = 0; i < N / 2; i += 2) emit(i, gradient(i), gradient(i + 1));
}

}  // namespace jaxflash::cuda::sm80
