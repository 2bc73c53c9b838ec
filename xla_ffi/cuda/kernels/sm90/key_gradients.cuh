// The arithmetic of the dK and dV kernels. Scores are computed transposed, so that the weights and their gradient feed
// the next products from registers.
#pragma once

#include "sm90/key_major.cuh"

namespace jaxflash::cuda {

using Lines = Line<Side::kKey>[2];
using Kept = RowBits<kQueryTile>[2];

// One statistic of a step's queries. Loads are slow while products keep shared memory busy, so the first kAhead are
// made at once, ahead of their use.
template <int kAhead>
struct ColumnStat {
  const float* stat;
  float2 pairs[kQueryTile / 8];

  DEVICE explicit ColumnStat(const float* stat) : stat(stat) {
#pragma unroll
    for (int i = 0; i < 4 * kAhead; i += 4) pairs[i / 4] = load_pair(shared_address(stat + column_of(i)));
  }

  // Of the two queries that values i and i + 1 belong to.
  DEVICE float2 operator[](int i) const {
    return i / 4 < kAhead ? pairs[i / 4] : *reinterpret_cast<const float2*>(stat + column_of(i));
  }
};

inline constexpr bool kSpareRegisters = kPlainScores && !kHasDropout && !kHasMask;
using EarlyStat = ColumnStat<kSpareRegisters ? kQueryTile / 8 : 0>;

DEVICE void find_lines(const Params& p, const Work& work, int first_key, Lines& lines) {
#pragma unroll
  for (int row = 0; row < 2; ++row)
    lines[row].set_token(p, work.batch, first_key + 16 * warp_in_warpgroup() + fragment_row(row));
}

DEVICE void start_step(const Params& p, int batch, int head, int query, Lines& lines, Kept& kept) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    lines[row].set_head(p, batch, head);
    kept[row] = lines[row].kept<kQueryTile>(p, query);
  }
}

// Turns dot products into the weights that multiply dO, and leaves in their place each one's factor in its gradient.
DEVICE void weigh(const Params& p, const Lines& lines, const QueryStep& step, const EarlyStat& lses, int query,
                  const BiasTile& bias_tile, int slab, const Kept& kept, float (&dots)[kQueryTile / 2],
                  u32 (&weights)[kQueryTile / 4]) {
  const bool mixed = kHasMask && uniform(step.mixed);
  RowBits<kQueryTile> visible[2];
  if constexpr (kPlainScores) {
    hide<kQueryTile>(p, dots, lines, query, mixed);
  } else {
#pragma unroll
    for (int row = 0; row < 2; ++row) visible[row] = lines[row].visible<kQueryTile>(p, query, mixed);
  }
  u32 bias_pairs[4];
#pragma unroll
  for (int first = 0; first < kQueryTile / 2; first += 2) {
    const int row = row_of(first);
    const float2 lse = lses[first], max = kHasBias ? ColumnStat<0>(step.max)[first] : float2{};
    float2 bias;
    if constexpr (kStagesBias) {
      if (first % 8 == 0) bias_tile.read_transposed(bias_pairs, first / 8, slab);
      bias = unpack<BiasElement>(bias_pairs[first / 2 % 4]);
    } else {
      bias = {lines[row].bias(p, query + column_of(first)), lines[row].bias(p, query + column_of(first + 1))};
    }
    float dropped[2];
#pragma unroll
    for (int i = first; i < first + 2; ++i) {
      const Score score = lines[row].score(p, dots[i], query + column_of(i), i == first ? bias.x : bias.y);
      const RowStats stats = i == first ? RowStats{lse.x, 0, max.x} : RowStats{lse.y, 0, max.y};
      const float weight = kPlainScores || visible[row][rank_of(i)] ? stats.weight(p, score.value) : 0;
      dropped[i % 2] = kept[row][rank_of(i)] ? weight : 0;
      dots[i] = weight * score.slope * (kPlainScale ? 1 : lines[row].scale);
    }
    weights[first / 2] = pack<Element>(dropped[0], dropped[1]);
  }
}

template <int kAhead>
DEVICE void differentiate(const Params& p, const ColumnStat<kAhead>& deltas, const Kept& kept,
                          const float (&factors)[kQueryTile / 2], const float (&d_weights)[kQueryTile / 2],
                          u32 (&d_dots)[kQueryTile / 4]) {
  const auto d_dot = [&](int i, float delta) {
    return factors[i] * (through_dropout(p, d_weights[i], kept[row_of(i)][rank_of(i)]) - delta);
  };
#pragma unroll
  for (int i = 0; i < kQueryTile / 2; i += 2) {
    const float2 delta = deltas[i];
    d_dots[i / 2] = pack<Element>(d_dot(i, delta.x), d_dot(i + 1, delta.y));
  }
}

// Stores dK or dV, or adds it to `sums` where several blocks share these keys.
template <int kSize, int N>
DEVICE void store_gradient(const Params& p, const KeyMajor& plan, const Work& work, int first_key, void* gradient,
                           float* sums, const float (&values)[N], float scale) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int key = first_key + 16 * warp_in_warpgroup() + fragment_row(row);
    const i64 batch = (plan.slots > 1 ? i64(work.split) * p.batch : 0) + work.batch;
    const i64 at = ((batch * p.keys + key) * p.kv_heads + work.kv_head) * kSize;
    if (!sums) {
      store_row<kSize>(key < p.keys ? static_cast<Element*>(gradient) + at : nullptr, values, row, scale);
    } else if (key < p.keys && work.steps > 0) {
#pragma unroll
      for (int i = 2 * row; i < kSize / 2; i += 4)
        atomic_add(sums + at + column_of(i), values[i] * scale, values[i + 1] * scale);
    }
  }
}

DEVICE void store_keys(const Params& p, const KeyMajor& plan, const Work& work, int first_key,
                       const float (&d_key)[kHeadWidth / 2]) {
  store_gradient<kHeadSize>(p, plan, work, first_key, p.d_key, plan.d_key_sums, d_key, kPlainScale ? p.scale : 1);
}

DEVICE void store_values(const Params& p, const KeyMajor& plan, const Work& work, int first_key,
                         const float (&d_value)[kValueWidth / 2]) {
  store_gradient<kValueSize>(p, plan, work, first_key, p.d_value, plan.d_value_sums, d_value, p.keep_scale);
}

// Rounds the sums that several blocks added up into dK or dV, eight elements to a thread.
extern "C" __global__ __launch_bounds__(256) void finish_keys(const float4* sums, int slots, uint4* gradient,
                                                              i64 vectors) {
  const i64 vector = i64(blockIdx.x) * 256 + threadIdx.x;
  if (vector >= vectors) return;
  float4 halves[2] = {};
  for (int slot = 0; slot < slots; ++slot) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 a = halves[half], b = sums[2 * (slot * vectors + vector) + half];
      halves[half] = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    }
  }
  gradient[vector] = {pack<Element>(halves[0].x, halves[0].y), pack<Element>(halves[0].z, halves[0].w),
                      pack<Element>(halves[1].x, halves[1].y), pack<Element>(halves[1].z, halves[1].w)};
}

}  // namespace jaxflash::cuda
