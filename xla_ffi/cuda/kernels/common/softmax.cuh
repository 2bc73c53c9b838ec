// Online softmax over the two rows that a thread holds.
//
// Any reference near a row's maximum gives the same result, so the maximum is found on the first tile and then kept
// for as long as the weights stay small. Most tiles thus skip the maximum, its shuffles and the rescaling.
#pragma once

#include "common/line.cuh"

namespace jaxflash::cuda {

struct RowResult {
  float factor;  // turns the accumulated row into the output
  float lse, row_max;
};

struct Softmax {
  // Keeps every weight inside float16's range.
  static constexpr float kMaxPartialSum = 1 << 14;
  static constexpr float kSumRange = 0x1p48f;        // leaves the weighted values 2^80 either way in float32
  static constexpr float kMaxFoldedReference = 256;  // whose rounding in base 2 costs no 16-bit precision
  static constexpr float kNoReference = -kFloatMax;

  // In base 2 with plain scores. Otherwise in the scores' own units, since scaling finfo.min would overflow.
  float reference[2] = {kNoReference, kNoReference};
  float sum[2] = {};  // this thread's share

  // Takes in a tile of scores, rescaling `out` if need be. Calls emit(i, low, high) with the weights of values i and
  // i + 1; a later call for the same i replaces the earlier one. The whole warp calls this.
  // kFolds saves an instruction for each score that is not plain, by scaling a moderate reference to base 2 first.
  template <bool kFirst = false, bool kFolds = false, int kScores, int kOutputs, typename Emit>
  DEVICE void add(const Params& p, const float (&scores)[kScores], float (&out)[kOutputs], Emit emit) {
    const float to_base2 = p.scale * kLog2E;
    float partial[2];
    bool fits = false;
    if (!kFirst && (!kFolds || is_moderate())) {
      weigh<kFolds>(p, scores, partial, emit);
      fits = __all_sync(kAllLanes, partial[0] + partial[1] <= kMaxPartialSum);
    }
    if (!fits) {
      float shrink[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float even = scores[2 * row], odd = scores[2 * row + 1];
#pragma unroll
        for (int i = 4 + 2 * row; i < kScores; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
        const float raised = fmaxf(reference[row], quad_max(fmaxf(even, odd)) * (kPlainScores ? to_base2 : 1));
        shrink[row] = exp_of_units(reference[row] - raised);
        reference[row] = raised;
        if constexpr (!kFirst) sum[row] *= shrink[row];
      }
      if constexpr (!kFirst) {
#pragma unroll
        for (int i = 0; i < kOutputs; ++i) out[i] *= shrink[row_of(i)];
      }
      weigh(p, scores, partial, emit);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) sum[row] = kFirst ? partial[row] : sum[row] + partial[row];
  }

  // Like `add`, for rows that have no other scores; `is_empty(row)` says that one has none at all. bfloat16 has the
  // range to hold most rows' weights with a reference of zero, so that is tried first.
  template <int kScores, typename IsEmpty, typename Emit>
  DEVICE void add_all(const Params& p, const float (&scores)[kScores], IsEmpty is_empty, Emit emit) {
    if constexpr (kSame<Element, bf16>) {
      reference[0] = reference[1] = 0;
      weigh(p, scores, sum, emit);
      const auto fits = [&](int row) {
        return (sum[row] <= kSumRange) & ((sum[row] >= 1 / kSumRange) | is_empty(row));
      };
      if (__all_sync(kAllLanes, fits(0) & fits(1))) return;
      reference[0] = reference[1] = kNoReference;
    }
    float no_output[1];
    add<true>(p, scores, no_output, emit);
  }

  // The whole warp calls this.
  DEVICE RowResult finish(const Params& p, int row, float sink) const {
    return finish(p, reference[row], quad_sum(sum[row]), sink);
  }

  DEVICE static RowResult finish(const Params& p, float reference, float sum, float sink) {
    const float sink_units = kPlainScores ? sink * kLog2E : sink;
    const float top = fmaxf(reference, sink_units), shrink = exp_of_units(reference - top);
    const float total = sum * shrink + exp_of_units(sink_units - top);
    const float factor = __fdividef(kHasDropout ? shrink * p.keep_scale : shrink, total);
    const float log_total = kSame<Element, float> ? logf(total) : __logf(total);
    const float lse = kHasBias ? log_total : (kPlainScores ? top * kLn2 : top) + log_total;
    const bool empty = sum == 0;
    return {empty ? 0 : factor, empty ? sink : lse, kHasBias && !empty ? top : 0};
  }

  DEVICE static float exp_of_units(float difference) {
    return fast_exp2(kPlainScores ? difference : difference * kLog2E);
  }

 private:
  DEVICE bool is_moderate() const {
    return __all_sync(kAllLanes, fmaxf(fabsf(reference[0]), fabsf(reference[1])) <= kMaxFoldedReference);
  }

  // Emits the weights under the present reference, and sets `sums` to this thread's share of each row's.
  template <bool kFolded = false, int kScores, typename Emit>
  DEVICE void weigh(const Params& p, const float (&scores)[kScores], float (&sums)[2], Emit emit) const {
    const auto weight = [&](int i) {
      const float from = reference[row_of(i)];
      if constexpr (kFolded) return fast_exp2(fmaf(scores[i], kLog2E, -from * kLog2E));
      return exp_of_units(kPlainScores ? fmaf(scores[i], p.scale * kLog2E, -from) : scores[i] - from);
    };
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

// A query's index in arrays of shape [batch, queries, heads]. The API keeps those under 2^31 elements.
DEVICE i64 row_index(const Params& p, int batch, int query, int head) {
  return (u32(batch) * p.queries + query) * p.heads + head;
}

DEVICE void store_residuals(const Params& p, i64 row, const RowResult& result) {
  if (!p.lse) return;
  p.lse[row] = result.lse;
  if constexpr (kHasBias) p.row_max[row] = result.row_max;
}

}  // namespace jaxflash::cuda
