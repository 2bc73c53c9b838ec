// The arithmetic of the dK and dV kernels. Scores are computed transposed, so that the weights and their gradient feed
// the next products from registers.
#pragma once

#include "common/score_gradient.cuh"
#include "ptx/mma.cuh"
#include "sm90/key_major.cuh"

namespace jaxflash::cuda {

using Lines = Line<Side::kKey>[2];
using KeptPairs = Kept<kQueryTile>;
using VisiblePairs = Visible<kQueryTile>;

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

  // Of the two queries that value i and its neighbour belong to.
  DEVICE float2 operator[](int i) const {
    return i / 4 < kAhead ? pairs[i / 4] : *reinterpret_cast<const float2*>(stat + column_of(i / 4 * 4));
  }
};

inline constexpr bool kSpareRegisters = kScoresHaveUnit && !kHasAlibi && !kHasDropout && !kHasMask;
using EarlyStat = ColumnStat<kSpareRegisters ? kQueryTile / 8 : 0>;

DEVICE void find_lines(const Params& p, const Work& work, int first_key, Lines& lines) {
  const int first = first_key + own_first_row();
  lines[0].set_token(p, work.batch, first), lines[1].set_token(p, work.batch, first + 8);
}

// One step's queries, as the 64 keys of one consumer see them. Make this while the first product runs.
struct Step {
  const Params& p;
  const Lines& lines;
  const QueryStep& queries;
  const BiasTile& bias_tile;
  const int batch, first, slab;
  const bool is_marked, mixed;
  const KeptPairs kept = KeptPairs::of_one_head(p, lines, first);

  // Also sets the lines to the queries' head.
  DEVICE static Step start(const Params& p, Lines& lines, const QueryStep& queries, const BiasTile& bias_tile,
                           int batch, int first, int slab) {
    lines[0].set_head(p, batch, queries.head), lines[1].set_head(p, batch, queries.head);
    const bool is_marked = queries.start.is_marked(), mixed = kHasMask && uniform(queries.start.mixed());
    return {p, lines, queries, bias_tile, batch, first, slab, is_marked, mixed};
  }

  // Does all that comes before `for_pairs`.
  DEVICE VisiblePairs prepare(float (&dots)[kQueryTile / 2]) const {
    return VisiblePairs::prepare(p, dots, lines, first, mixed, is_marked,
                                 [&](int i) { return QueryPlace{batch, first + column_of(i), queries.head}; });
  }

  // Calls visit(i, low, high) with the pairs of values i and i + 1.
  template <int kAhead, typename Visit>
  DEVICE void for_pairs(const ColumnStat<kAhead>& lses, const float (&dots)[kQueryTile / 2],
                        const VisiblePairs& visible, Visit visit) const {
    u32 staged[4];
#pragma unroll
    for (int i = 0; i < kQueryTile / 2; i += 2) {
      const auto& line = lines[row_of(i)];
      const int query = first + column_of(i);
      const float2 lse = lses[i], max = kStatsHaveMax ? ColumnStat<0>(queries.max)[i] : float2{};
      float2 bias;
      if constexpr (kStagesBias) {
        if (i % 8 == 0) bias_tile.read_transposed(staged, i / 8, slab);
        bias = unpack<BiasElement>(staged[i / 2 % 4]);
      } else {
        bias = {line.bias(p, query), line.bias(p, query + 1)};
      }
      visit(i, Pair::of(p, line, {lse.x, 0, max.x}, dots[i], {first, i}, bias.x, visible[i]),
            Pair::of(p, line, {lse.y, 0, max.y}, dots[i + 1], {first, i + 1}, bias.y, visible[i + 1]));
    }
  }

  // Values i and i + 1 of the weights that multiply dO.
  DEVICE u32 round_weights(int i, float low, float high) const {
    return pack<Element>(kept[i] ? low : 0, kept[i + 1] ? high : 0);
  }

  // The same of the dot products' gradient, from their `Pair::factor`.
  DEVICE u32 round_gradients(int i, float low, float high, const float (&d_weights)[kQueryTile / 2],
                             float2 delta) const {
    return pack<Element>(low * weight_excess(p, d_weights[i], kept[i], delta.x),
                         high * weight_excess(p, d_weights[i + 1], kept[i + 1], delta.y));
  }

  // Turns dot products into the weights that multiply dO, and leaves in their place each one's `Pair::factor`.
  DEVICE void weigh(const EarlyStat& lses, float (&dots)[kQueryTile / 2], u32 (&weights)[kQueryTile / 4]) const {
    for_pairs(lses, dots, prepare(dots), [&](int i, Pair low, Pair high) {
      weights[i / 2] = round_weights(i, low.weight, high.weight);
      dots[i] = low.factor(lines[row_of(i)]), dots[i + 1] = high.factor(lines[row_of(i)]);
    });
  }

  template <int kAhead>
  DEVICE void differentiate(const ColumnStat<kAhead>& deltas, const float (&factors)[kQueryTile / 2],
                            const float (&d_weights)[kQueryTile / 2], u32 (&d_dots)[kQueryTile / 4]) const {
#pragma unroll
    for (int i = 0; i < kQueryTile / 2; i += 2)
      d_dots[i / 2] = round_gradients(i, factors[i], factors[i + 1], d_weights, deltas[i]);
  }
};

// dK or dV of the 64 keys that a warpgroup holds.
template <bool kOfKeys>
struct KeyGradient {
  static constexpr int kSize = kOfKeys ? kHeadSize : kValueSize, kValues = Slice<kSize>::kWidth / 2;
  using Values = float[kValues];

  // `slab` counts the tile's keys by 64. Each thread's values are 128 vectors apart.
  DEVICE static float4* sums_at(const KeyMajor& plan, int place, int slab) {
    constexpr int kKeyVectors = 16 * Slice<kHeadSize>::kWidth,
                  kSlabVectors = kKeyVectors + 16 * Slice<kValueSize>::kWidth;
    const i64 start = (i64(place) * (kKeyTile / 64) + slab) * kSlabVectors + (kOfKeys ? 0 : kKeyVectors);
    return reinterpret_cast<float4*>(plan.key_sums) + start + threadIdx.x % 128;
  }

  DEVICE static void store(const Params& p, int batch, int kv_head, int first_key, int slice, const Values& values) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int key = first_key + own_first_row() + 8 * row;
      Element* to = static_cast<Element*>(kOfKeys ? p.d_key : p.d_value) +
                    ((i64(batch) * p.keys + key) * p.kv_heads + kv_head) * kSize;
      Slice<kSize>::store(key < p.keys ? to : nullptr, values, row, kOfKeys ? dot_factor(p) : weight_factor(p), slice);
    }
  }

  // Stores it, or adds it to the sums where several blocks share these keys.
  DEVICE static void finish(const Params& p, const KeyMajor& plan, const Work& work, int slab, const Values& values) {
    if (work.sums < 0) return store(p, work.batch, work.kv_head, work.first_key + 64 * slab, plan.slice, values);
    float4* const sums = sums_at(plan, work.sums, slab);
#pragma unroll
    for (int i = 0; i < kValues; i += 4)
      if (work.steps > 0) atomic_add_four(&sums[32 * i].x, values + i);
  }

  DEVICE static void round_sums(const Params& p, const KeyMajor& plan, const Assignment& job, int tile, int slab) {
    Values values = {};
    for (int slot = 0; slot < plan.slots; ++slot) {
      const float4* const sums = sums_at(plan, tile * plan.slots + slot, slab);
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        const float4 four = __ldcs(sums + 32 * i);
        values[i] += four.x, values[i + 1] += four.y, values[i + 2] += four.z, values[i + 3] += four.w;
      }
    }
    store(p, job.batch, job.part, job.rank * kKeyTile + 64 * slab, plan.slice, values);
  }
};

// Rounds what several blocks added up. Two blocks, for dK and dV, take each 64 keys of the tiles that were shared.
extern "C" __global__ __launch_bounds__(128, 1) void finish_keys(const __grid_constant__ Params p,
                                                                 const __grid_constant__ KeyMajor plan) {
  await_previous_kernel();
  const Schedule& schedule = plan.schedule;
  const int slab = blockIdx.x / 2 % (kKeyTile / 64), tile = blockIdx.x / 2 / (kKeyTile / 64);
  const int index = plan.tails[chosen_cut(schedule.counters)].whole_jobs + (tile >> schedule.paired);
  if (index >= schedule.jobs) return;
  const Assignment job = locate_sorted(schedule, index, tile & schedule.paired);
  if (job.rank < 0) return;
  if (kWantsKey && blockIdx.x % 2) KeyGradient<true>::round_sums(p, plan, job, tile, slab);
  if (kWantsValue && blockIdx.x % 2 == 0) KeyGradient<false>::round_sums(p, plan, job, tile, slab);
}

}  // namespace jaxflash::cuda
