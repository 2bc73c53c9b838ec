// Attention over a share of a row's keys: how any family stores it, and how the shares are merged.
#pragma once

#include "common/slices.cuh"
#include "common/softmax.cuh"

namespace jaxflash::cuda {

// Stores one of a thread's two rows as it stands, unless `index` is negative. The whole warp calls this.
template <int kValues>
DEVICE void store_partial(const Partials& partials, i64 index, const Softmax& softmax, const float (&out)[kValues],
                          int row, int slice) {
  const float2 state{softmax.pivot[row], quad_sum(softmax.sum[row])};
  if (index < 0) return;
  Slice<kValueSize>::store(partials.outputs + index * kValueSize, out, row, 1, slice);
  if (lane_index() % 4 == 0 && slice == 0) reinterpret_cast<float2*>(partials.softmax)[index] = state;
}

// Four columns of a row's output over some of its keys.
struct Partial {
  float pivot = Softmax::kNoPivot, sum = 0;
  float4 out = {};

  // Takes a pivot that is no lower than the present one.
  DEVICE void raise_to(float top) {
    const float shrink = fast_exp(pivot - top);
    *this = {top, sum * shrink, {out.x * shrink, out.y * shrink, out.z * shrink, out.w * shrink}};
  }

  // Takes in one with the same pivot.
  DEVICE void add(const Partial& other) {
    sum += other.sum;
    out = {out.x + other.out.x, out.y + other.out.y, out.z + other.out.z, out.w + other.out.w};
  }

  // Takes in those of all lanes that are a multiple of `across` away.
  DEVICE void add_lanes(int across) {
    float top = pivot;
    for (int lanes = across; lanes < 32; lanes *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, lanes));
    raise_to(top);
    for (int lanes = across; lanes < 32; lanes *= 2) {
      const auto swap = [&](float x) { return __shfl_xor_sync(kAllLanes, x, lanes); };
      add({top, swap(sum), {swap(out.x), swap(out.y), swap(out.z), swap(out.w)}});
    }
  }
};

template <typename T>
DEVICE void store_four(T* to, float4 x) {
  if constexpr (kSame<T, float>) {
    *reinterpret_cast<float4*>(to) = x;
  } else {
    *reinterpret_cast<uint2*>(to) = {pack<T>(x.x, x.y), pack<T>(x.z, x.w)};
  }
}

// How many warps merge one row. Each has `across` lanes side by side in the row, and spreads the rest over the splits,
// so that few loads follow one another.
DEVICE u32 merging_warps(int across) { return ceil_div(kValueSize, 4 * across); }

// Merges a row's splits in a fixed order, adds the sink, and stores the result. Split s has the partial row
// `s * stride + offset`. The whole warp calls this, as the `part`-th of the row's `merging_warps`.
DEVICE void merge_row(const Params& p, const Partials& partials, Span splits, u32 stride, u32 offset, i64 row,
                      float sink, u32 part, int across) {
  constexpr int kLoadsAtOnce = 8;
  const int column = 4 * (part * across + (lane_index() & (across - 1))), down = 32 / across;
  Partial total;
  for (int first = splits.begin + lane_index() / across; first < splits.end && column < kValueSize;
       first += down * kLoadsAtOnce) {
    Partial loaded[kLoadsAtOnce];
    float top = total.pivot;
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const i64 index = i64(min(first + i * down, splits.end - 1)) * stride + offset;
      const float2 state = reinterpret_cast<const float2*>(partials.softmax)[index];
      loaded[i] = {state.x, state.y, *reinterpret_cast<const float4*>(partials.outputs + index * kValueSize + column)};
      top = fmaxf(top, state.x);
    }
    total.raise_to(top);
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      if (first + i * down >= splits.end) loaded[i].pivot = -infinity();
      loaded[i].raise_to(top);
      total.add(loaded[i]);
    }
  }
  total.add_lanes(across);
  if (lane_index() >= across || column >= kValueSize) return;

  const RowResult result = Softmax::finish(p, total.pivot, total.sum, sink);
  const float4 out{total.out.x * result.factor, total.out.y * result.factor, total.out.z * result.factor,
                   total.out.w * result.factor};
  store_four(static_cast<Element*>(p.out) + row * kValueSize + column, out);
  if (column == 0) store_residuals(p, row, result);
}

}  // namespace jaxflash::cuda
