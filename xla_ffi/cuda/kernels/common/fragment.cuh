// The register layout of a 16 x N accumulator in one warp, which mma.sync and wgmma share.
//
// A thread holds N / 2 values in two rows, lane / 4 and lane / 4 + 8. The four lanes of a quad share those rows.
#pragma once

#include "ptx/numbers.cuh"

namespace jaxflash::cuda {

// Which of its two rows a thread's value `i` is in, and the how-manieth of that row's values it is.
DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
DEVICE constexpr int rank_of(int i) { return i / 4 * 2 + i % 2; }

DEVICE int fragment_row(int row) { return lane_index() / 4 + 8 * row; }
DEVICE int column_of_rank(int rank) { return rank / 2 * 8 + rank % 2 + lane_index() % 4 * 2; }
DEVICE int column_of(int i) { return column_of_rank(rank_of(i)); }

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

template <typename T>
DEVICE T warp_sum(T x) {
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) x += __shfl_xor_sync(kAllLanes, x, lanes);
  return x;
}

// The sum over this lane and those below it.
DEVICE int warp_running_sum(int x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int lower = __shfl_up_sync(kAllLanes, x, step);
    if (lane_index() >= step) x += lower;
  }
  return x;
}

DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

// One bit for each value that a thread holds of one row of N columns, by rank.
template <int N>
struct RowBits {
  static constexpr int kRanks = N / 4, kWords = ceil_div(kRanks, 32);
  u32 words[kWords];

  DEVICE static RowBits all() {
    RowBits bits;
#pragma unroll
    for (u32& word : bits.words) word = ~0u;
    return bits;
  }

  // The columns in [begin, end).
  DEVICE static RowBits between(int begin, int end) {
    const int first = ranks_before(begin), last = ranks_before(end);
    RowBits bits;
#pragma unroll
    for (int w = 0; w < kWords; ++w) bits.words[w] = low_bits(last - 32 * w) & ~low_bits(first - 32 * w);
    return bits;
  }

  DEVICE bool operator[](int rank) const { return words[rank / 32] & 1u << rank % 32; }

  // Clears the bits of the columns that fail `test`.
  template <int kUnroll = 8, typename Test>
  DEVICE void keep_if(Test test) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const int ranks = kRanks - 32 * w < 32 ? kRanks - 32 * w : 32;
      u32 passed = 0;
#pragma unroll kUnroll
      for (int bit = 0; bit < ranks; ++bit) passed |= u32(test(column_of_rank(32 * w + bit))) << bit;
      words[w] &= passed;
    }
  }

  // The same, where all of the warp's rows have one answer. Each lane then tests a column in 32.
  template <typename Test>
  DEVICE void keep_if_for_warp(Test test) {
#pragma unroll
    for (int first = 0; first < N; first += 32) {
      const u32 failed = __ballot_sync(kAllLanes, !test(first + lane_index()));
      // The product gathers this lane's two bits of each byte in the top one.
      const u32 own = (failed >> column_of_rank(0) & 0x03030303) * 0x01041040 >> 24;
      words[first / 128] &= ~(own << first / 4 % 32);
    }
  }

 private:
  DEVICE static int ranks_before(int column) {
    const int past_first = max(column - column_of_rank(0), 0);
    return past_first / 8 * 2 + min(past_first % 8, 2);
  }

  DEVICE static u32 low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }
};

// Lane q of a quad ends up with register q of each of the four lanes.
DEVICE void quad_transpose(u32 (&x)[4]) {
#pragma unroll
  for (int step = 1; step <= 2; step *= 2) {
    const bool upper = lane_index() & step;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & step) continue;
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? x[i] : x[i + step], step);
      x[i] = upper ? received : x[i];
      x[i + step] = upper ? x[i + step] : received;
    }
  }
}

// Writes the first kColumns (a multiple of 8) of one of the thread's rows, scaled, in whole sectors of global memory.
// The whole warp calls this; a quad whose `to` is null writes nothing.
template <int kColumns, typename T, int kValues>
DEVICE void store_row(T* to, const float (&values)[kValues], int row, float scale) {
  constexpr int kGroups = kColumns / 8;
  if constexpr (kSame<T, float>) {
#pragma unroll
    for (int i = 2 * row; i < 4 * kGroups; i += 4)
      if (to) *reinterpret_cast<float2*>(to + column_of(i)) = {values[i] * scale, values[i + 1] * scale};
  } else {
#pragma unroll
    for (int first = 0; first < kGroups; first += 4) {
      u32 pairs[4] = {};
#pragma unroll
      for (int group = first; group < first + 4 && group < kGroups; ++group)
        pairs[group - first] = pack<T>(values[4 * group + 2 * row] * scale, values[4 * group + 2 * row + 1] * scale);
      quad_transpose(pairs);
      const int group = first + lane_index() % 4;
      if (to && group < kGroups) *reinterpret_cast<uint4*>(to + 8 * group) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
}

}  // namespace jaxflash::cuda
