// The lines of a warp's strips of 16 rows.
#pragma once

#include "common/line.cuh"

namespace jaxflash::cuda::sm80 {

// A `describe` function sets the tokens of an array of lines, and may set their heads.
template <Side kSide, int kCount>
struct Lines {
  using Array = Line<kSide>[kCount][2];

  Array of_strip;
  Span clear;  // the columns that every row of the warp sees

  // The whole warp calls this.
  template <typename Describe>
  DEVICE explicit Lines(Describe describe) {
    describe(of_strip);
    Span own{0, kIntMax};
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const Reach& reach = of_strip[i / 2][i % 2].reach;
      const Span span = reach.holes ? Span{} : reach.span;
      own = {max(own.begin, span.begin), min(own.end, span.end)};
      if constexpr (kHasDrafts) own.end = min(own.end, reach.draft.keys.begin);
    }
    clear = {__reduce_max_sync(kAllLanes, own.begin), __reduce_min_sync(kAllLanes, own.end)};
  }

  // As the function of this name. Plain calls have the largest tiles and no registers to spare, so their few edge
  // tiles describe the lines again.
  template <int N, typename Describe>
  DEVICE void hide(const Params& p, float (&scores)[kCount][N / 2], int first, bool mixed, Describe describe) const {
    constexpr bool kDescribeAgain = kPlainScores && !kHasMask && !kHasDropout;
    Lines lines = *this;
    if constexpr (kDescribeAgain) {
      if (__all_sync(kAllLanes, clear.begin <= first && first + N <= clear.end)) return;
      describe(lines.of_strip);
    }
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) cuda::hide<N>(p, scores[strip], lines.of_strip[strip], first, mixed);
  }

  // What the backward kernels do to their dot products first.
  template <int N, typename Describe>
  DEVICE void prepare(const Params& p, float (&dots)[kCount][N / 2], int first, bool mixed, Describe describe) const {
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) factor_scores<N>(p, dots[strip], of_strip[strip], first);
    hide<N>(p, dots, first, mixed, describe);
  }
};

}  // namespace jaxflash::cuda::sm80
