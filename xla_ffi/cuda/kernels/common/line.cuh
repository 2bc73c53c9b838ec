// One row of the score matrix (a query) or of its transpose (a key), with all that the options do to its scores.
// Members that the configuration does not use cost no registers.
#pragma once

#include "common/fragment.cuh"
#include "common/masks.cuh"
#include "config.h"
#include "functions/score_mod.h"

namespace jaxflash::cuda {

// With kFactoredScores, a score is kept as a value that still has to be multiplied by a positive constant, its unit.
// That product then folds into the exponent. With plain scores, the value is the dot product itself.
inline constexpr bool kPlainScores = kFactoredScores && !kHasAlibi && !kHasSoftcap && !kHasScoreMod;

// A `score_mod` that only adds to the score counts as factored too, with a unit of one. It may give any float.
inline constexpr bool kScoresHaveUnit = kFactoredScores && !kHasScoreMod;

DEVICE float score_unit(const Params& p) { return !kScoresHaveUnit ? 1 : kHasSoftcap ? p.softcap : p.scale; }

DEVICE float in_units(const Params& p, float x) {
  return kScoresHaveUnit ? __fmul_rn(x, kHasSoftcap ? p.inverse_softcap : __fdividef(1, p.scale)) : x;
}

// Both passes round a score in this one way, so that the largest cancels exactly against the row's maximum.
DEVICE float whole_score(const Params& p, float value) {
  return kScoresHaveUnit ? __fmul_rn(value, score_unit(p)) : value;
}

// Up to here, rounding a row's maximum in base 2 costs the weights none of the precision of Element.
inline constexpr float kModerateScore = kSame<Element, bf16> ? 2048 : kSame<Element, f16> ? 256 : 16;

// The inner hash of the pattern in jaxflash/core/dropout.py, short of its last step.
DEVICE u32 dropout_stir(u32 x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  return (x ^ x >> 15) * 0x846CA68Bu;
}

DEVICE u32 dropout_mix(u32 x) { return dropout_stir(x) ^ dropout_stir(x) >> 16; }

DEVICE float head_scale(const Params& p, int batch, int head) {
  return !kPlainScale && p.scales ? p.scale * p.scales[i64(batch) * p.heads + head] : p.scale;
}

struct Score {
  float value;  // in units of `score_unit`
  float slope;  // the whole score's derivative by scale * dot
  Modified<kTerms> modified;
};

template <Side kSide>
struct Line {
  static constexpr bool kQuery = kSide == Side::kQuery;

  Reach reach;
  int token;  // kept inside the arrays
  int entry;  // of the batch
  float scale, alibi_slope;
  i64 bias_offset;
  const u8* mask;
  u32 hash, column_seed, first_column;
  int own_head;
  ScoreMod<kSide> mod;

  // A token beyond the length is fine, and sees nothing.
  DEVICE void set_token(const Params& p, int batch, int index) {
    reach = reach_of<kSide, kHasSegments>(p, batch, index);
    token = min(index, capacity<kSide>(p) - 1);
    entry = batch;
    // A mask of padding is the same for every query and head, so a key that it hides sees nothing.
    if constexpr (kMaskByKey) {
      mask = p.mask + plane_offset(p.mask_strides, batch, 0);
      if (!kQuery && !mask[token * p.mask_strides.key]) reach.span = {};
    }
  }

  // Follows `set_token`. `head` is a query head.
  DEVICE void set_head(const Params& p, int batch, int head) {
    const i64 index = i64(batch) * p.heads + head;
    scale = head_scale(p, batch, head);
    if constexpr (kHasAlibi) alibi_slope = in_units(p, p.alibi_slopes[index]);
    if constexpr (kHasBias) bias_offset = plane_offset(p.bias_strides, batch, head) + token * across(p.bias_strides);
    if constexpr (kMaskModByHead) own_head = head;
    if constexpr (kHasScoreMod) mod.set_head(p, batch, head), mod.set_token(p, token);
    if constexpr (kHasMaskArray && !kMaskByKey)
      mask = p.mask + plane_offset(p.mask_strides, batch, head) + token * across(p.mask_strides);
    if constexpr (kHasDropout) {
      const u32* seeds = p.dropout_seeds + 4 * index;
      hash = dropout_mix((token + seeds[kQuery ? 2 : 3]) ^ seeds[kQuery ? 0 : 1]);
      column_seed = seeds[kQuery ? 1 : 0];
      first_column = seeds[kQuery ? 3 : 2];
    }
  }

  // Whether all of N columns from `first` are visible, the boolean mask aside.
  template <int N>
  DEVICE bool sees_all(int first) const {
    return reach.span.begin <= first && first + N <= reach.span.end && !(kHasSegments && reach.holes) &&
           !(kHasDrafts && first + N > reach.draft.keys.begin);
  }

  // Which of N columns from `first` are visible. The boolean mask is read only if `mixed`. The whole warp calls this.
  template <int N>
  DEVICE RowBits<N> visible(const Params& p, int first, bool mixed) const {
    auto bits = RowBits<N>::between(reach.span.begin - first, reach.span.end - first);
    if constexpr (kHasSegments) {
      if (reach.holes) {
        const int *ids = segment_ids<kOther<kSide>>(p, entry), own = segment_ids<kSide>(p, entry)[token];
        bits.keep_if([&](int column) { return ids[inside(p, first + column)] == own; });
      }
    }
    if constexpr (kHasDrafts) {
      if (first + N > reach.draft.keys.begin)
        bits.keep_if([&](int column) { return reach.draft.shows(p, first + column); });
    }
    if constexpr (kHasMaskMod) {
      if (mixed) bits.template keep_if<!kMaskModIsShort ? 1 : kFactoredScores ? 2 : 8>(mask_mod(p, first));
    }
    if constexpr (kHasMaskArray) {
      if (!kMaskByKey && mixed) bits.keep_if(mask_array(p, first));
      if (kMaskByKey && kQuery && mixed) bits.keep_if_for_warp(mask_array(p, first));
    }
    return bits;
  }

  // Tells whether the boolean mask shows a column, counted from `first`.
  DEVICE auto mask_array(const Params& p, int first) const {
    return [&p, first, this](int column) { return mask[inside(p, first + column) * along(p.mask_strides)] != 0; };
  }

  // Tells whether `mask_mod` shows a column, counted from `first`, which kAlignment divides. Few tiles ask, so nothing
  // is held for them.
  template <int kAlignment = 1>
  DEVICE auto mask_mod(const Params& p, int first) const {
    int own = token;
    asm volatile("" : "+r"(own));
    return [&p, first, own, mod = MaskMod(p, entry, kMaskModByHead ? own_head : 0)](int column) {
      const Either<(kAlignment > 1), Aligned<kAlignment>, int> other = Aligned<kAlignment>{first, column};
      return kQuery ? mod.shows(p, own, other) : mod.shows(p, other, own);
    };
  }

  DEVICE u32 column_hash(int column) const { return dropout_mix((column + first_column) ^ column_seed); }

  // Whether a column survives dropout. The hash's last step cannot change its upper half, and the lower one only
  // matters where the upper equals the threshold's. So the threshold's upper half can stand in for it in that step.
  DEVICE bool keeps(const Params& p, u32 hashed_column) const {
    return (dropout_stir(hash + hashed_column) ^ p.dropout_threshold >> 16) >= p.dropout_threshold;
  }

  // Where a column's element is in the bias, and in its gradient.
  DEVICE i64 bias_index(const Params& p, int column) const {
    return bias_offset + inside(p, column) * along(p.bias_strides);
  }

  DEVICE float bias(const Params& p, int column) const {
    if constexpr (!kHasBias) return 0;
    return to_float(static_cast<const BiasElement*>(p.bias)[bias_index(p, column)]);
  }

  // Every rounding is spelt out, since each kernel must arrive at the same bits.
  DEVICE Score score(const Params& p, float dot, Column column, float bias) const {
    Score score{dot, 1};
    if constexpr (kHasSoftcap && kFactoredScores) {
      score.value = fast_tanh(dot * in_units(p, p.scale));
    } else if constexpr (kHasSoftcap) {
      const float squashed = tanhf(__fmul_rn(dot, scale) * p.inverse_softcap);
      score = {kHasBias ? fmaf(squashed, p.softcap, bias) : __fmul_rn(squashed, p.softcap), 1 - squashed * squashed};
    } else if constexpr (!kScoresHaveUnit) {
      score.value = kHasBias ? fmaf(dot, scale, bias) : __fmul_rn(dot, scale);
    }
    if constexpr (kHasAlibi) score.value = fmaf(-alibi_slope, distance(p, column), score.value);
    if constexpr (kHasScoreMod) {
      constexpr bool kIsProduct = !kHasSoftcap && !kHasBias && !kHasAlibi;
      const auto modified =
          modify<kScoreModIsLong>(p, mod, kIsProduct ? dot : score.value, kIsProduct ? scale : 1, column);
      return {modified.value, score.slope * modified.slope, modified};
    }
    return score;
  }

  // The slope of a factored score follows from its value, and is finite for a hidden one too.
  DEVICE static float slope_at(float value) { return kHasSoftcap ? __saturatef(fmaf(-value, value, 1)) : 1; }

 private:
  DEVICE float distance(const Params& p, Column column) const {
    if constexpr (kHasDrafts) return fabsf(float(reach.center - reach.draft.position(p, column)));
    if constexpr (!kExactDistances) return fabsf(float(reach.center - column));
    return fabsf(__fadd_rn(float(column.base - reach.center), float(column.step)));
  }

  DEVICE static i64 across(const Strides& strides) { return kQuery ? strides.query : strides.key; }
  DEVICE static i64 along(const Strides& strides) { return kQuery ? strides.key : strides.query; }
  DEVICE static int inside(const Params& p, int column) { return min(column, capacity<kOther<kSide>>(p) - 1); }
};

// Turns a fragment of dot products into the values of their scores, if those are factored.
template <int N, Side kSide>
DEVICE void factor_scores(const Params& p, float (&dots)[N / 2], const Line<kSide> (&lines)[2], int first) {
#pragma unroll
  for (int i = 0; kFactoredScores && i < N / 2; ++i) dots[i] = lines[row_of(i)].score(p, dots[i], {first, i}, 0).value;
}

// Whether none of this thread's values in a fragment of N columns from `first` is hidden.
template <int N, Side kSide>
DEVICE bool sees_all(const Line<kSide> (&lines)[2], int first, bool mixed) {
  return lines[0].template sees_all<N>(first) && lines[1].template sees_all<N>(first) && !(kHasMask && mixed);
}

// The columns that all of a warp's rows see, the masks aside.
template <Side kSide>
DEVICE Span seen_by_all(const Line<kSide> (&lines)[2]) {
  const Reach &a = lines[0].reach, &b = lines[1].reach;
  return {__reduce_max_sync(kAllLanes, max(a.span.begin, b.span.begin)),
          __reduce_min_sync(kAllLanes, a.holes || b.holes ? 0 : min(a.span.end, b.span.end))};
}

// Unrolled, so that the rows share what follows from a column. N divides `first`, so much of
// that is the same for the whole fragment, such as the column's block or its row of an image.
template <int N, Side kSide>
DEVICE void hide_by_mask_mod(const Params& p, float (&scores)[N / 2], const Line<kSide> (&lines)[2], int first) {
  const auto upper = lines[0].template mask_mod<N>(p, first), lower = lines[1].template mask_mod<N>(p, first);
#pragma unroll
  for (int i = 0; i < N / 2; ++i)
    scores[i] = (row_of(i) ? lower(column_of(i)) : upper(column_of(i))) ? scores[i] : -infinity();
}

// Sets the hidden scores of a fragment of N columns from `first` to minus infinity. The whole warp calls this.
template <int N, Side kSide>
DEVICE void hide(const Params& p, float (&scores)[N / 2], const Line<kSide> (&lines)[2], int first, bool mixed) {
  if (kMaskModIsShort && !kHasMaskArray && mixed && first % N == 0) {
    hide_by_mask_mod<N>(p, scores, lines, first);
    mixed = false;
  }
  if (kMaskByKey && !kHasMaskMod && kSide == Side::kQuery && mixed) {  // all rows have the same keys hidden
    auto shown = RowBits<N>::all();
    shown.keep_if_for_warp(lines[0].mask_array(p, first));
#pragma unroll
    for (int i = 0; i < N / 2; ++i) scores[i] = shown[rank_of(i)] ? scores[i] : -infinity();
    mixed = false;
  }
  if (__all_sync(kAllLanes, sees_all<N>(lines, first, mixed))) return;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const RowBits<N> visible = lines[row].template visible<N>(p, first, mixed);
#pragma unroll
    for (int rank = 0; rank < N / 4; ++rank) {
      float& score = scores[rank / 2 * 4 + row * 2 + rank % 2];
      score = visible[rank] ? score : -infinity();
    }
  }
}

// Like `hide`, and quicker where only the first and last kEdge columns have hidden scores, as in a window's band.
template <int N, int kEdge, Side kSide>
DEVICE void hide_edges(const Params& p, float (&scores)[N / 2], const Line<kSide> (&lines)[2], int first) {
  constexpr int kMiddle = N - 2 * kEdge;
  if constexpr (kMiddle > kEdge && !kHasMask) {
    const bool open =
        lines[0].template sees_all<kMiddle>(first + kEdge) && lines[1].template sees_all<kMiddle>(first + kEdge);
    if (__all_sync(kAllLanes, open)) {
#pragma unroll
      for (int i = 0; i < kEdge / 2; ++i) {
        const Span span = lines[row_of(i)].reach.span;
        const int origin = first + column_of(0), column = i / 4 * 8 + i % 2;
        if (column < span.begin - origin) scores[i] = -infinity();
        if (N - kEdge + column >= span.end - origin) scores[(N - kEdge) / 2 + i] = -infinity();
      }
      return;
    }
  }
  hide<N>(p, scores, lines, first, false);
}

}  // namespace jaxflash::cuda
