// Matrix products in one warp. A float32 number is the sum of kParts bfloat16 parts; a 16-bit one is its only part.
#pragma once

#include "config.h"
#include "ptx/mma.cuh"

namespace jaxflash::cuda::sm80 {

// 16 x 16 numbers in the registers of a warp.
struct Operand {
  u32 parts[kParts][4];

  // Sets what are values i and i + 1 of an accumulator, which makes this a left operand.
  DEVICE void set(int i, float low, float high) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const u32 pair = parts[part][i / 2 % 4] = pack<Part>(low, high);
      const float2 taken = unpack<Part>(pair);
      low -= taken.x;
      high -= taken.y;
    }
  }

  // The same for a pair that the first part holds exactly.
  DEVICE void set_exact(int i, u32 pair) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) parts[part][i / 2 % 4] = part == 0 ? pair : 0;
  }
};

// What a product sums over. Tensor cores truncate at each addition, which biases a long float32 sum: such a sum is made
// in short pieces, which are then added with rounding. A mirrored product has its operands swapped, and adds its parts
// in the order that gives the same bits.
enum class Over { kHead, kHeadMirrored, kTokens };

template <Over kOver>
DEVICE void multiply_operands(float* sum, const Operand& left, const Operand& right) {
  constexpr bool kInPieces = kParts > (kOver == Over::kTokens ? 1 : 2);
  float piece[8] = {};
  // The smallest products go first, and those below the last part's weight are dropped.
#pragma unroll
  for (int order = kParts - 1; order >= 0; --order) {
#pragma unroll
    for (int step = 0; step <= order; ++step) {
      const int part = kOver == Over::kHeadMirrored ? order - step : step;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        mma<Part>((kInPieces ? piece : sum) + 4 * half, left.parts[part], right.parts[order - part] + 2 * half);
    }
  }
  if constexpr (kInPieces) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += piece[i];
  }
}

// sums[m] += sum over k of left(m, k) * right(k, n), where all indices count in sixteens and kDepth does not.
//
// Float32 pieces do not depend on each other, so in one long stretch of code the compiler would start more of them than
// the registers hold. A loop breaks up the long products, and a branch that is always taken the wide ones.
template <Over kOver, int kDepth, int kStrips, int kValues, typename Left, typename Right>
DEVICE void multiply(float (&sums)[kStrips][kValues], Left left, Right right) {
  constexpr int kSteps = ceil_div(kDepth, 16),
                kUnroll = kOver != Over::kTokens && kParts > 1 && kSteps > 4 ? 2 : kSteps;
  constexpr int kColumns = kValues / 8,
                kStretch = kParts > 1 && kColumns > 4 ? (kParts * kColumns > 24 ? 2 : 4) : kColumns;
#pragma unroll kUnroll
  for (int k = 0; k < kSteps; ++k) {
    Operand lefts[kStrips];
#pragma unroll
    for (int m = 0; m < kStrips; ++m) lefts[m] = left(m, k);
#pragma unroll
    for (int first = 0; first < kColumns; first += kStretch) {
      if (kStretch < kColumns && anew(gridDim.x) == 0) continue;
#pragma unroll
      for (int n = first; n < first + kStretch && n < kColumns; ++n) {
        const Operand shared = right(k, n);
#pragma unroll
        for (int m = 0; m < kStrips; ++m) multiply_operands<kOver>(sums[m] + 8 * n, lefts[m], shared);
      }
    }
  }
}

}  // namespace jaxflash::cuda::sm80
