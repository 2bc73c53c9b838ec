// Keys and values of 8 bits, for Hopper's forward kernel. The copy engine puts a tile's bytes at the start of its rows,
// and one more warpgroup widens them in place, with a thread for each row.
#pragma once

#include "ptx/eight_bits.cuh"
#include "sm90/query_major.cuh"

namespace jaxflash::cuda {

// The scales of each tile's keys. Consumers read them after releasing the tile, so they have one more stage.
using KeyScales = float[kKeyStages + 1][kKeyTile];

inline constexpr float kStoredUnit = kWideningFactor<Element, KeyElement>;

// Widens a row, and with kScales multiplies it by `scale`.
template <bool kScales, typename T>
DEVICE void widen_row(T& tile, int row, float scale) {
  constexpr int kChunks = T::kColumns / 16, kAtOnce = 4;
  const auto chunk = [&](int index) { return tile.address(row, index / 8) + (index % 8 ^ row % 8) * 16; };
  // From the right, so that no bytes are overwritten before they are read.
#pragma unroll
  for (int first = (kChunks - 1) / kAtOnce * kAtOnce; first >= 0; first -= kAtOnce) {
    u32 words[kAtOnce][4];
#pragma unroll
    for (int i = 0; i < kAtOnce && first + i < kChunks; ++i) read_vector(words[i], chunk(first + i));
#pragma unroll
    for (int i = 0; i < 2 * kAtOnce && first + i / 2 < kChunks; ++i) {
      const u32 low = words[i / 2][i % 2 * 2], high = words[i / 2][i % 2 * 2 + 1];
      u32 pairs[] = {widen<Element, KeyElement, 0, 1>(low), widen<Element, KeyElement, 2, 3>(low),
                     widen<Element, KeyElement, 0, 1>(high), widen<Element, KeyElement, 2, 3>(high)};
#pragma unroll
      for (u32& pair : pairs)
        if (kScales) pair = pack<Element>(unpack<Element>(pair).x * scale, unpack<Element>(pair).y * scale);
      write_vector(chunk(2 * first + i), pairs);
    }
  }
}

// The widening warpgroup's whole work.
template <typename Rows>
DEVICE void widen_tiles(const Params& p, const QueryMajor& plan, QueryMajorShared<Rows>& shared) {
  static_assert(!kEightBits || (kKeyTile <= 128 && kKeyTile % 32 == 0));
  const int row = threadIdx.x % 128;
  if (row >= kKeyTile) return;
  for (QueryWalk<Rows> walk{p, plan, shared, 0}; walk.await_rows(); walk.finish()) {
    const int batch = walk.work().batch;
    const KeyRows rows(p, batch, walk.task().sequence, walk.kv_head());
    const Span seen = shown_to<Side::kQuery>(p, batch, walk.task().tokens);
#pragma unroll 1
    for (int tile = 0; tile < walk.tiles; ++tile, ++walk.use) {
      const u32 stage = shared.key_ring.stage(walk.use), parity = walk.use / kKeyStages % 2;
      shared.landed[0][stage].wait(parity);
      // A key that is not read may have a NaN for its scale.
      float key_scale = 0, value_scale = 0;
      if (const int key = walk.step(tile).first_key + row; seen.begin <= key && key < seen.end) {
        if constexpr (kKeyRowScales) key_scale = KeyRows::scale<true>(p, rows.row(p, key, rows.page(p, key)));
        if constexpr (kValueRowScales) value_scale = KeyRows::scale<false>(p, rows.row(p, key, rows.page(p, key)));
      }
      widen_row<false>(shared.keys[stage], row, 1);
      if constexpr (kKeyRowScales)
        shared.template spare<KeyScales>()[walk.use % (kKeyStages + 1)][row] = key_scale * kStoredUnit;
      publish_writes(shared.key_ring.filled(walk.use));
      shared.landed[1][stage].wait(parity);
      widen_row<kValueRowScales>(shared.values[stage], row, value_scale * kStoredUnit);
      publish_writes(shared.value_ring.filled(walk.use));
    }
  }
}

// What a consumer still has to multiply by. A row's own scale is already in its values.
template <typename Rows>
class StoredScales {
 public:
  DEVICE explicit StoredScales(const QueryWalk<Rows>& walk) : walk_(walk) {
    if constexpr (kEightBits) {
      const Params& p = walk.p;
      const int head = walk.kv_head_index();
      if constexpr (!kKeyRowScales) of_keys_ = p.key_head_scales[head] * kStoredUnit;
      if constexpr (!kValueRowScales) of_values_ = p.value_head_scales[head] * kStoredUnit;
    }
  }

  // For the current tile.
  DEVICE void apply_to_dots(float (&dots)[kKeyTile / 2]) const {
    if constexpr (kKeyRowScales) {
      scale_columns(dots, walk_.shared.template spare<KeyScales>()[walk_.use % (kKeyStages + 1)]);
    } else if constexpr (kEightBits) {
#pragma unroll
      for (float& dot : dots) dot = __fmul_rn(dot, of_keys_);
    }
  }

  DEVICE void apply_to_output(float (&out)[kValueWidth / 2]) const {
#pragma unroll
    for (int i = 0; kEightBits && !kValueRowScales && i < kValueWidth / 2; ++i) out[i] *= of_values_;
  }

 private:
  const QueryWalk<Rows>& walk_;
  float of_keys_, of_values_;
};

}  // namespace jaxflash::cuda
