// Which values of a fragment of N columns survive dropout. The whole warp calls these.
#pragma once

#include "common/line.cuh"

namespace jaxflash::cuda {

// Calls visit(i, kept) for each value. All of the warp's rows belong to one head, so that they share the columns'
// hashes, of which each lane makes only a few.
template <int N, Side kSide, typename Visit>
DEVICE void draw_dropout(const Params& p, const Line<kSide> (&lines)[2], int first, Visit visit) {
#pragma unroll
  for (int start = 0; start < N; start += 32) {
    const u32 own = lines[0].column_hash(first + start + lane_index());
#pragma unroll
    for (int i = start / 2; i < start / 2 + 16 && i < N / 2; ++i) {
      if (row_of(i) == 1) continue;
      const u32 column = __shfl_sync(kAllLanes, own, column_of(i - start / 2));
      visit(i, lines[0].keeps(p, column));
      visit(i + 2, lines[1].keeps(p, column));
    }
  }
}

// One bit for each value.
template <int N>
struct Kept {
  u32 words[ceil_div(N, 64)] = {};

  template <Side kSide>
  DEVICE static Kept of_one_head(const Params& p, const Line<kSide> (&lines)[2], int first) {
    Kept kept;
    if constexpr (kHasDropout) {
      draw_dropout<N>(p, lines, first, [&](int i, bool is_kept) {
        if (is_kept) kept.words[i / 32] |= 1u << i % 32;
      });
#pragma unroll
      for (u32& word : kept.words) asm volatile("" : "+r"(word));  // or the hashes would be held in its place
    }
    return kept;
  }

  template <Side kSide>
  DEVICE static Kept of_any_heads(const Params& p, const Line<kSide> (&lines)[2], int first) {
    Kept kept;
#pragma unroll
    for (int start = 0; kHasDropout && start < N / 2; start += 32) {
#pragma unroll 1
      for (int four = start; four < start + 32 && four < N / 2; four += 4) {
        u32 bits = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Line<kSide>& line = lines[row_of(i)];
          bits |= u32(line.keeps(p, line.column_hash(first + 2 * four + column_of(i)))) << i;
        }
        kept.words[start / 32] |= bits << (four - start);
      }
    }
    return kept;
  }

  DEVICE bool operator[](int i) const { return !kHasDropout || words[i / 32] & 1u << i % 32; }
};

}  // namespace jaxflash::cuda
