// Keys and values of 8 bits stay so in shared memory. A warp reads them as if each pair were one 16-bit number, and
// widens them in registers.
//
// Of every sixteen columns, a thread then has four neighbours, where a product expects two and two. Keys are multiplied
// by queries that are read in the same order. Values give an output whose columns `restore_columns` puts right.
#pragma once

#include "common/key_rows.cuh"
#include "ptx/eight_bits.cuh"
#include "sm80/tile.cuh"

namespace jaxflash::cuda::sm80 {

// What the keys or values of a tile are multiplied by, for each column of the scores that a thread holds.
struct Scales {
  float by_rank[kKeys / 4];
};

// The scales of a tile while they are being loaded: lane l has those of keys l and l + 32.
template <bool kByRow>
struct LoadedScales {
  float own[ceil_div(kKeys, 32)];

  // The whole warp calls this.
  DEVICE Scales spread() const {
    Scales scales;
#pragma unroll
    for (int rank = 0; rank < kKeys / 4; ++rank) {
      const float whole = own[kByRow ? rank / 8 : 0] * kWideningFactor<Part, KeyElement>;
      scales.by_rank[rank] = kByRow ? __shfl_sync(kAllLanes, whole, column_of_rank(rank) % 32) : whole;
    }
    return scales;
  }
};

// Like the `right_transposed` of a view of 16-bit keys.
template <typename Wide = Part, typename Bytes>
DEVICE auto widened_keys(const View<Bytes>& view) {
  return [view](int k, int n) {
    u32 words[2];
    load_two_matrices(words, view.rows_of_chunk(n, k));
    Operand operand;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      operand.set_exact(4 * half, widen<Wide, KeyElement, 0, 1>(words[half]));
      operand.set_exact(4 * half + 2, widen<Wide, KeyElement, 2, 3>(words[half]));
    }
    return operand;
  };
}

// An fp8 number reaches float16 in one instruction, and bfloat16 in four. So a warp's bfloat16 queries are turned into
// float16 instead, times a power of two, unless that would round any of them.
struct HalfQueries {
  static constexpr int kSteps = ceil_div(kHeadSize, 16);
  float inverse = 0;  // of that power, or zero if the queries stay as they are

  // The whole warp calls this.
  DEVICE void convert(Operand (&queries)[kSteps]) {
    const auto pair = [&](int i) { return unpack<bf16>(queries[i / 4].parts[0][i % 4]); };
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) largest = fmaxf(largest, fmaxf(fabsf(pair(i).x), fabsf(pair(i).y)));
    const int exponent = int(__reduce_max_sync(kAllLanes, __float_as_uint(largest)) >> 23) - 127;
    const int shift = clamp(15 - exponent, 0, 64);
    const float power = __uint_as_float((127 + shift) << 23);

    u32 halves[4 * kSteps];
    bool is_exact = true;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const float2 raised{pair(i).x * power, pair(i).y * power};
      halves[i] = pack<f16>(raised.x, raised.y);
      is_exact &= unpack<f16>(halves[i]).x == raised.x && unpack<f16>(halves[i]).y == raised.y;
    }
    if (!__all_sync(kAllLanes, is_exact)) return;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) queries[i / 4].parts[0][i % 4] = halves[i];
    inverse = __uint_as_float((127 - shift) << 23);
  }

  template <typename Bytes>
  DEVICE void multiply(float (&dots)[kKeys / 2], const Operand (&queries)[kSteps], const View<Bytes>& keys) const {
#pragma unroll
    for (int i = 0; i < kSteps * kKeys / 16; ++i) {
      const int k = i / (kKeys / 16), n = i % (kKeys / 16);
      const Operand key = widened_keys<f16>(keys)(k, n);
      mma<f16>(dots + 8 * n, queries[k].parts[0], key.parts[0]);
      mma<f16>(dots + 8 * n + 4, queries[k].parts[0], key.parts[0] + 2);
    }
#pragma unroll
    for (float& dot : dots) dot *= inverse;
  }
};

// Like the `right` of a view of 16-bit values. A row's own scale goes into its values, since it could take the weights
// out of float16's range.
template <typename Bytes, int kWidth>
DEVICE auto widened_values(const View<Bytes, kWidth>& view, const Scales& scales) {
  return [view, scales](int k, int n) {
    u32 words[2];
    load_two_matrices_transposed(words, view.rows_of_chunk(k, n));
    Operand operand;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 pair =
          i < 2 ? widen<Part, KeyElement, 0, 2>(words[i % 2]) : widen<Part, KeyElement, 1, 3>(words[i % 2]);
      if constexpr (kValueRowScales) {
        const float* own = scales.by_rank + 4 * k + i % 2 * 2;
        operand.set(2 * i, __fmul_rn(unpack<Part>(pair).x, own[0]), __fmul_rn(unpack<Part>(pair).y, own[1]));
      } else {
        operand.set_exact(2 * i, pair);
      }
    }
    return operand;
  };
}

// A tile of any width as the right factor of its product.
template <typename Whole>
DEVICE auto keys_as_factor(const View<Whole>& view) {
  if constexpr (kEightBits) {
    return widened_keys(view);
  } else {
    return view.right_transposed();
  }
}

template <typename Whole, int kWidth>
DEVICE auto values_as_factor(const View<Whole, kWidth>& view, const Scales& scales) {
  if constexpr (kEightBits) {
    return widened_values(view, scales);
  } else {
    return view.right();
  }
}

template <int kCount>
DEVICE void scale_columns(float (&dots)[kCount][kKeys / 2], const Scales& scales) {
#pragma unroll
  for (int i = 0; i < kCount * kKeys / 2; ++i) {
    float& dot = dots[i / (kKeys / 2)][i % (kKeys / 2)];
    dot = __fmul_rn(dot, scales.by_rank[rank_of(i % (kKeys / 2))]);
  }
}

// Gives an output of `widened_values` the usual layout, times a factor. The whole warp calls this.
template <int kValues>
DEVICE void restore_columns(float (&out)[kValues], float factor) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < kValues; i += 2) {
    if (i & 4) continue;
    // Of one row, lane c of a quad has columns 4c and 4c + 2 in values i and i + 1, and the odd ones four further on.
    const float own[] = {out[i], out[i + 4], out[i + 1], out[i + 5]};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto take = [&](float x) { return __shfl_sync(kAllLanes, x, lane % 4 / 2 + j / 2 * 2, 4); };
      const float first = take(own[j % 2]), second = take(own[2 + j % 2]);
      out[i + j / 2 * 4 + j % 2] = __fmul_rn(lane % 2 ? second : first, factor);
    }
  }
}

}  // namespace jaxflash::cuda::sm80
