// Gradients that the warps of a block hold in pieces, and the float32 sums through which several blocks share one.
//
// A sum is [batch, heads, padded tokens, width], except that each strip of 16 tokens lies in the order of the registers
// that hold it, so that every addition is one contiguous run.
#pragma once

#include "sm80/arguments.h"
#include "sm80/tile.cuh"

namespace jaxflash::cuda::sm80 {

struct Shape {
  int down, across;
};

// As many pieces as whole sixteens allow, and then as square, which takes the fewest reads of shared memory.
DEVICE constexpr Shape best_shape(int rows, int columns) {
  Shape best{1, 1};
  for (int across = 1; across <= kWarps && columns % (16 * across) == 0; across *= 2) {
    for (int down = 1; down * across <= kWarps; ++down) {
      if (rows % (16 * down)) continue;
      const int more = down * across - best.down * best.across;
      const bool squarer = rows / down + columns / across < rows / best.down + columns / best.across;
      if (more > 0 || (more == 0 && squarer)) best = {down, across};
    }
  }
  return best;
}

// How the warps share a matrix.
template <int kRows, int kColumns>
struct WarpGrid {
  static constexpr int kDown = best_shape(kRows, kColumns).down, kAcross = best_shape(kRows, kColumns).across;
  static constexpr int kHeight = kRows / kDown, kWidth = kColumns / kAcross;

  DEVICE static bool has_piece() { return warp_index() < kDown * kAcross; }
  DEVICE static u32 row() { return warp_index() % kDown * kHeight; }
  DEVICE static u32 column() { return warp_index() / kDown % kAcross * kWidth; }
};

// Where this lane's values 4 * group to 4 * group + 3 are in a strip, and how far apart.
DEVICE int place_in_strip(int group) { return 128 * group + (kSinceHopper ? 4 : 1) * lane_index(); }
inline constexpr int kValueDistance = kSinceHopper ? 1 : 32;

// Writes a strip's columns from `column`, a multiple of its width, into tokens from `first` of one head of an array
// [batch, tokens, heads, kSize].
template <int kSize, int kValues>
DEVICE void store_strip(void* array, int batch, int tokens, int heads, int head, int first, int column,
                        const float (&values)[kValues], float factor) {
  constexpr int kWidth = 2 * kValues, kWhole = kSize / kWidth * kWidth;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = first + fragment_row(half);
    Element* to = static_cast<Element*>(array) + ((i64(batch) * tokens + token) * heads + head) * kSize + column;
    if (token >= tokens) to = nullptr;
    if (column < kWhole) store_row<kWidth>(to, values, half, factor);
    if constexpr (kWhole < kSize) {
      if (column == kWhole) store_row<kSize - kWhole>(to, values, half, factor);
    }
  }
}

// A warp's piece of the gradient of kRows tokens.
template <int kRows, int kColumns>
struct Piece : WarpGrid<kRows, kColumns> {
  using Grid = WarpGrid<kRows, kColumns>;
  static constexpr int kStrips = Grid::kHeight / 16;

  float values[kStrips][Grid::kWidth / 2] = {};

  // Adds the product of a tile [kRows, kDepth], or its transpose, and a tile [kDepth, kColumns].
  template <bool kTransposed, int kDepth, typename Left>
  DEVICE void add_product(const Left& left, const Tile<kDepth, kColumns>& right) {
    if (!Grid::has_piece()) return;
    constexpr int kStretch = kParts == 1 ? kDepth : kDepth % 64 == 0 ? 32 : 16;  // see `multiply`
    const u32 row = anew(Grid::row()), column = anew(Grid::column()), lane = anew(lane_index());
#pragma unroll 1
    for (u32 first = 0; first < kDepth; first += kStretch) {
      const auto columns = View<Tile<kDepth, kColumns>, Grid::kWidth>{right, first, column, lane}.right();
      if constexpr (kTransposed) {
        const View<Left, Grid::kHeight> rows{left, first, row, lane};
        multiply<Over::kTokens, kStretch>(values, rows.left_transposed(), columns);
      } else {
        multiply<Over::kTokens, kStretch>(values, View<Left, kStretch>{left, row, first, lane}.left(), columns);
      }
    }
  }

  // `first` is the index of the first token among all of the sum's.
  DEVICE void add_to(float* sum, i64 first) const {
    if (!Grid::has_piece()) return;
    float* corner = sum + first * kColumns + anew(Grid::row() * kColumns + place_in_strip(Grid::column() / 8));
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < Grid::kWidth / 2; i += 4) {
        float* to = corner + 16 * strip * kColumns + 32 * i;
        if constexpr (kSinceHopper) {
          atomic_add_four(to, values[strip] + i);
        } else {
#pragma unroll
          for (int j = 0; j < 4; ++j) atomic_add(to + j * kValueDistance, values[strip][i + j]);
        }
      }
    }
  }

  template <int kSize>
  DEVICE void store(void* array, int batch, int tokens, int heads, int head, int first, float factor) const {
    if (!Grid::has_piece()) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      store_strip<kSize>(array, batch, tokens, heads, head, first + Grid::row() + 16 * strip, Grid::column(),
                         values[strip], factor);
    }
  }
};

// Adds up the planes of a sum, and rounds it into an array [batch, tokens, heads, kSize]. One warp for each strip.
template <int kSize, int kColumns>
DEVICE void round_sum(const float* sum, int planes, void* array, int batches, int tokens, int heads, float factor) {
  constexpr int kWidth = kColumns % 64 ? 32 : 64;
  const u32 strips = round_up(tokens, kStatsPadding) / 16;
  const i64 strip = i64(blockIdx.x) * kRoundingWarps + threadIdx.x / 32, plane_strips = i64(batches) * heads * strips;
  const u32 unit = blockIdx.x / (strips / kRoundingWarps);
  const int first = 16 * (strip - i64(unit) * strips);
  if (first >= tokens) return;
#pragma unroll 1
  for (int column = 0; column < kSize; column += kWidth) {
    float values[kWidth / 2] = {};
#pragma unroll 1
    for (int plane = 0; plane < planes; ++plane) {
      const float* from = sum + (plane * plane_strips + strip) * 16 * kColumns + place_in_strip(column / 8);
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 4) {
        const float* four = from + 32 * i;
        const float4 x =
            kSinceHopper ? *reinterpret_cast<const float4*>(four)
                         : float4{four[0], four[kValueDistance], four[2 * kValueDistance], four[3 * kValueDistance]};
        values[i] += x.x, values[i + 1] += x.y, values[i + 2] += x.z, values[i + 3] += x.w;
      }
    }
    store_strip<kSize>(array, unit / heads, tokens, heads, unit % heads, first, column, values, factor);
  }
}

}  // namespace jaxflash::cuda::sm80
