// Online softmax over the two rows that a thread holds.
//
// A row's pivot is the number subtracted from its scores before the exponential. Any pivot near the row's maximum gives
// the same result, so the maximum is found on the first tile and then kept for as long as the weights stay small. Most
// tiles thus skip the maximum, its shuffles and the rescaling, and take one multiply-add for each exponent. That rounds
// the pivot, so a warp with a huge one subtracts it exactly instead.
// A call that returns the largest score finds the maximum of every tile, so that the pivot is that score.
#pragma once

#include "common/line.cuh"

namespace jaxflash::cuda {

struct RowResult {
  float factor;  // turns the accumulated row into the output
  float lse, row_max, max_logit;
};

struct Softmax {
  // Keeps every weight inside float16's range.
  static constexpr float kMaxPartialSum = 1 << 14;
  static constexpr float kSumRange = 0x1p48f;  // leaves the weighted values 2^80 either way in float32
  static constexpr float kNoPivot = -kFloatMax;

  float pivot[2] = {kNoPivot, kNoPivot};    // whole scores
  float sum[2] = {};                        // this thread's share
  float highest[2] = {kNoPivot, kNoPivot};  // under batch invariance, where asking for it must not move the pivot

  // Takes in a tile of the values of scores, rescaling `out` if need be. Calls emit(i, low, high) with the weights of
  // values i and i + 1; a later call for the same i replaces the earlier one. The whole warp calls this.
  template <bool kFirst = false, int kScores, int kOutputs, typename Emit>
  DEVICE void add(const Params& p, float (&scores)[kScores], float (&out)[kOutputs], Emit emit) {
    if constexpr (kBatchInvariant) return add_row_by_row<kFirst>(p, scores, out, emit);
    float partial[2];
    bool fits = false;
    // Beside a bias, huge pivots are common enough to look for them first.
    if (!kFirst && !kWantsMaxLogit && (kFactoredScores || __all_sync(kAllLanes, can_fold()))) {
      weigh(scores, score_unit(p) * kLog2E, pivot, partial, emit);
      fits = __all_sync(kAllLanes, (partial[0] + partial[1] <= kMaxPartialSum) & (!kFactoredScores | can_fold()));
    }
    if (!fits) {
      float shrink[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float raised = fmaxf(pivot[row], largest(p, scores, row));
        shrink[row] = fast_exp(pivot[row] - raised);
        pivot[row] = raised;
        if constexpr (!kFirst) sum[row] *= shrink[row];
      }
      if constexpr (!kFirst) {
#pragma unroll
        for (int i = 0; i < kOutputs; ++i) out[i] *= shrink[row_of(i)];
      }
      const bool folds = __all_sync(kAllLanes, can_fold());
      if (!folds) {
#pragma unroll
        for (int i = 0; i < kScores; ++i) scores[i] = whole_score(p, scores[i]) - pivot[row_of(i)];
      }
      const float from[] = {folds ? pivot[0] : 0, folds ? pivot[1] : 0};
      weigh(scores, folds ? score_unit(p) * kLog2E : kLog2E, from, partial, emit);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) sum[row] = kFirst ? partial[row] : sum[row] + partial[row];
  }

  // Like `add` for moderate pivots, where exponent(i, offset) gives the base-2 score i plus `offset`. If a pivot would
  // have to rise, it takes nothing in, and returns false.
  template <int kScores, typename Exponent, typename Emit>
  DEVICE bool try_add(Exponent exponent, Emit emit) {
    float partial[2];
    weigh<kScores>(exponent, pivot, partial, emit);
    if (!__all_sync(kAllLanes, partial[0] + partial[1] <= kMaxPartialSum)) return false;
    sum[0] += partial[0], sum[1] += partial[1];
    return true;
  }

  // Like `add`, for rows that have no other scores; `is_empty(row)` says that one has none at all. bfloat16 has the
  // range to hold most rows' weights with a pivot of zero, so that is tried first.
  template <int kScores, typename IsEmpty, typename Emit>
  DEVICE void add_all(const Params& p, float (&scores)[kScores], IsEmpty is_empty, Emit emit) {
    if constexpr (kSame<Element, bf16> && !kWantsMaxLogit) {
      pivot[0] = pivot[1] = 0;
      weigh(scores, score_unit(p) * kLog2E, pivot, sum, emit);
      const auto fits = [&](int row) {
        return (sum[row] <= kSumRange) & ((sum[row] >= 1 / kSumRange) | is_empty(row));
      };
      if (__all_sync(kAllLanes, fits(0) & fits(1))) return;
      pivot[0] = pivot[1] = kNoPivot;
    }
    float no_output[1];
    add<true>(p, scores, no_output, emit);
  }

  // The whole warp calls this.
  DEVICE RowResult finish(const Params& p, int row, float sink) const {
    const float whole = quad_sum(sum[row]);
    RowResult result = finish(p, pivot[row], whole, sink);
    if (kBatchInvariant && whole != 0) result.max_logit = fmaf(0, whole, highest[row]);
    return result;
  }

  DEVICE static RowResult finish(const Params& p, float pivot, float sum, float sink) {
    const float top = fmaxf(pivot, sink), shrink = fast_exp(pivot - top);
    const float total = sum * shrink + fast_exp(sink - top);
    const float factor = __fdividef(kHasDropout ? shrink * p.keep_scale : shrink, total);
    const float log_total = kSame<Element, float> ? logf(total) : __logf(total);
    const float finite_sink = fabsf(sink) <= kFloatMax ? sink : 0;
    const float max_logit = fmaf(0, sum, pivot);  // the sum keeps a NaN, which fmaxf drops
    return sum == 0 ? RowResult{0, sink - finite_sink, finite_sink, -infinity()}
                    : RowResult{factor, log_total, top, max_logit};
  }

 private:
  template <int kScores>
  DEVICE static float largest(const Params& p, const float (&scores)[kScores], int row) {
    float even = scores[2 * row], odd = scores[2 * row + 1];
#pragma unroll
    for (int i = 4 + 2 * row; i < kScores; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
    return whole_score(p, quad_max(fmaxf(even, odd)));
  }

  // As `add`, but each row decides alone when to raise its pivot, so that its bits do not depend on the rows beside it.
  // The warp only votes on skipping what would change nothing.
  template <bool kFirst, int kScores, int kOutputs, typename Emit>
  DEVICE void add_row_by_row(const Params& p, float (&scores)[kScores], float (&out)[kOutputs], Emit emit) {
    float partial[2] = {};
    if constexpr (!kFirst) weigh(scores, score_unit(p) * kLog2E, pivot, partial, emit);
    const auto fits = [&](int row) { return !kFirst && (partial[row] <= kMaxPartialSum) & is_moderate(pivot[row]); };
#pragma unroll
    for (int row = 0; kWantsMaxLogit && row < 2; ++row) highest[row] = fmaxf(highest[row], largest(p, scores, row));
    if (kFirst || !__all_sync(kAllLanes, fits(0) & fits(1))) {
      float shrink[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const bool overflows = __ballot_sync(kAllLanes, !fits(row)) >> lane_index() / 4 * 4 & 0xF;
        const float own = largest(p, scores, row), raised = overflows ? fmaxf(pivot[row], own) : pivot[row];
        shrink[row] = fast_exp(pivot[row] - raised);
        sum[row] = __fmul_rn(sum[row], shrink[row]), pivot[row] = raised;
      }
#pragma unroll
      for (int i = 0; !kFirst && i < kOutputs; ++i) out[i] = __fmul_rn(out[i], shrink[row_of(i)]);
      if (!__all_sync(kAllLanes, can_fold())) {
#pragma unroll
        for (int i = 0; i < kScores; ++i)
          if (!is_moderate(pivot[row_of(i)])) scores[i] = in_units(p, whole_score(p, scores[i]) - pivot[row_of(i)]);
      }
      const float from[] = {is_moderate(pivot[0]) ? pivot[0] : 0, is_moderate(pivot[1]) ? pivot[1] : 0};
      weigh(scores, score_unit(p) * kLog2E, from, partial, emit);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) sum[row] += partial[row];
  }

  // Any visible score overflows from no pivot, and so raises it, unless a bias has made that score as low.
  DEVICE static bool is_moderate(float x) { return (fabsf(x) <= kModerateScore) | (kScoresHaveUnit && x == kNoPivot); }
  DEVICE bool can_fold() const { return is_moderate(pivot[0]) & is_moderate(pivot[1]); }

  // Emits the weights 2^(score * to_base2) / e^from, and sets `sums` to this thread's share of each row's.
  template <int kScores, typename Emit>
  DEVICE static void weigh(const float (&scores)[kScores], float to_base2, const float (&from)[2], float (&sums)[2],
                           Emit emit) {
    weigh<kScores>([&](int i, float offset) { return fmaf(scores[i], to_base2, offset); }, from, sums, emit);
  }

  template <int kScores, typename Exponent, typename Emit>
  DEVICE static void weigh(Exponent exponent, const float (&from)[2], float (&sums)[2], Emit emit) {
    // Rounding towards zero keeps kNoPivot finite.
    const auto weight = [&](int i) { return fast_exp2(exponent(i, __fmul_rz(from[row_of(i)], -kLog2E))); };
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      const float low = weight(i), high = weight(i + 1);
      sums[row_of(i)] = i < 4 ? low + high : sums[row_of(i)] + (low + high);
      emit(i, low, high);
    }
  }
};

DEVICE float sink_of(const Params& p, int batch, int head) {
  return p.sinks ? p.sinks[u32(batch * p.heads + head)] : -infinity();
}

struct QueryPlace {
  int batch, token, head;  // the token may be beyond the arrays
};

// A query's index in arrays of shape [batch, queries, heads]. The API keeps those under 2^31 elements.
DEVICE i64 row_index(const Params& p, int batch, int query, int head) {
  return (u32(batch) * p.queries + query) * p.heads + head;
}

DEVICE void store_residuals(const Params& p, i64 row, const RowResult& result) {
  if constexpr (kWantsMaxLogit) p.max_logit[row] = result.max_logit;
  if (!p.lse) return;
  p.lse[row] = result.lse;
  p.row_max[row] = result.row_max;
}

}  // namespace jaxflash::cuda
