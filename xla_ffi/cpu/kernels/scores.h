// What the options do to one row of a tile's scores. Both passes call this code, so they agree bit for bit.
//
// A row always has kTileKeys lanes. Those past the end of a short tile hold stale numbers until they are hidden.
#pragma once

#include "cpu/kernels/chunks.h"
#include "cpu/kernels/functions.h"
#include "cpu/kernels/mods.h"

namespace jaxflash::cpu {
namespace {

// Also gives the derivative of each capped score, if `slopes` is not null.
inline void Softcap(float cap, float* scores, float* slopes) {
  for (int i = 0; i < kTileKeys; i += kLanes) {
    const Floats ratio = Tanh(Load(scores + i) / cap);
    Store(scores + i, cap * ratio);
    if (slopes) Store(slopes + i, (1 - ratio) * (1 + ratio));
  }
}

// `array` is the bias, or its tangent.
inline void AddBias(const Problem& p, const void* array, const Row& row, Range keys, float* scores) {
  WithType(array, p.bias_layout.dtype, [&](auto* bias) {
    bias += row.bias_offset;
    if (p.bias_layout.key_stride) {
      for (int i = 0; i < keys.size(); i += kLanes)
        Store(scores + i, Load(scores + i) + Read(bias + keys.begin + i, keys.size() - i));
    } else {
      const float constant = Read(bias, 1)[0];
      for (int i = 0; i < kTileKeys; i += kLanes) Store(scores + i, Load(scores + i) + constant);
    }
  });
}

inline void SubtractAlibi(float slope, const Chunk& chunk, const Row& row, Range keys, float* scores) {
  int32_t positions[kTileKeys];
  const Range moved = chunk.positions ? chunk.new_keys & keys : Range{};
  if (!moved.empty()) {
    for (int i = 0; i < kTileKeys; ++i) positions[i] = keys.begin + i;
    std::copy_n(chunk.positions + (moved.begin - chunk.new_keys.begin), moved.size(),
                positions + (moved.begin - keys.begin));
  }
  for (int i = 0; i < kTileKeys; i += kLanes) {
    const Ints at = moved.empty() ? LaneNumbers() + int32_t(keys.begin + i) : Load<Ints>(positions + i);
    Store(scores + i, Load(scores + i) - slope * Abs(__builtin_convertvector(at - row.position, Floats)));
  }
}

// Hides the new keys that a draft's mask rules out, and those whose positions lie behind the window.
inline void HideNewKeys(const Problem& p, const Chunk& chunk, const Row& row, Range keys, float* scores) {
  const Range fresh = chunk.new_keys & keys;
  const int64_t left = LeftSide(p, chunk.batch);
  for (int64_t key = fresh.begin; key < fresh.end; ++key) {
    const int64_t column = key - chunk.new_keys.begin;
    if ((row.draft && !row.draft[column]) || (chunk.positions && row.position - chunk.positions[column] > left))
      scores[key - keys.begin] = -kInfinity;
  }
}

// Replaces scores rather than adding to them, so that a hidden NaN goes too.
inline void Hide(const Problem& p, const Chunk& chunk, const Row& row, Range keys, float* scores) {
  HideNewKeys(p, chunk, row, keys, scores);
  const Floats hidden = Splat(-kInfinity);
  const Range visible = row.keys & keys;
  if (visible.size() < kTileKeys) {
    const Ints lanes = LaneNumbers() - int32_t(visible.begin - keys.begin);
    const uint32_t count = std::max<int64_t>(visible.size(), 0);
    for (int i = 0; i < kTileKeys; i += kLanes) Store(scores + i, Words(lanes + i) < count ? Load(scores + i) : hidden);
  }
  if (row.mask) {
    for (int i = 0; i < keys.size(); i += kLanes) {
      const Words mask = Widen(LoadUpTo<Bytes>(row.mask + keys.begin + i, keys.size() - i));
      Store(scores + i, mask == 0 ? hidden : Load(scores + i));
    }
  }
  if (row.segments) {
    for (int i = 0; i < keys.size(); i += kLanes) {
      const Ints ids = LoadUpTo<Ints>(row.segments + keys.begin + i, keys.size() - i);
      Store(scores + i, ids == row.segment ? Load(scores + i) : hidden);
    }
  }
}

JAXFLASH_INLINE void CapAndShift(const Problem& p, const Chunk& chunk, const Row& row, Range keys, float* scores,
                                 float* cap_slopes) {
  if (p.softcap) Softcap(p.softcap, scores, cap_slopes);
  if (p.bias) AddBias(p, p.bias, row, keys, scores);
  if (p.alibi_slopes) SubtractAlibi(p.alibi_slopes[row.head], chunk, row, keys, scores);
}

// Turns a block's scaled products of queries and keys into its scores. `cap_slopes` may be null.
__attribute__((noinline)) void ApplyOptions(const Problem& p, const Chunk& chunk, Range block, Range keys, View scores,
                                            const View* cap_slopes) {
  const bool all_visible = keys.size() == kTileKeys && chunk.common_keys.Contains(keys);
  if (all_visible && !p.softcap && !p.bias && !p.alibi_slopes) return;
  for (int64_t i = 0; i < block.size(); ++i) {
    const Row& row = chunk.rows[block.begin + i];
    CapAndShift(p, chunk, row, keys, scores[i], cap_slopes ? (*cap_slopes)[i] : nullptr);
    if (!all_visible) Hide(p, chunk, row, keys, scores[i]);
  }
}

// The same for a stripe of rows of a call with `score_mod` or `mask_mod`.
__attribute__((noinline)) void ApplyOptionsAndMods(const Problem& p, const Chunk& chunk, Range stripe, Range keys,
                                                   View scores, const View* cap_slopes, Mods& mods) {
  const Row* rows = &chunk.rows[stripe.begin];
  for (int64_t i = 0; i < stripe.size(); ++i)
    CapAndShift(p, chunk, rows[i], keys, scores[i], cap_slopes ? (*cap_slopes)[i] : nullptr);
  mods.Apply(chunk, stripe, keys, scores);
  for (int64_t i = 0; i < stripe.size(); ++i) Hide(p, chunk, rows[i], keys, scores[i]);
}

// The pattern of jaxflash/core/dropout.py, for one row of a tile.
class Dropout {
 public:
  Dropout(const Problem& p, const Row& row, Range keys) : threshold_(p.dropout_threshold) {
    const uint32_t* seeds = p.dropout_seeds + 4 * row.head;
    query_hash_ = Mix((row.query + seeds[2]) ^ seeds[0]);
    key_seed_ = seeds[1];
    first_key_ = keys.begin + seeds[3];
  }

  // Zeroes the dropped ones among the lanes from `lane` on.
  JAXFLASH_INLINE Floats Apply(Floats x, int lane) const {
    const Words keys = Words(LaneNumbers()) + (first_key_ + lane);
    return Mix(query_hash_ + Mix(keys ^ key_seed_)) >= threshold_ ? x : Floats{};
  }

 private:
  uint32_t threshold_, query_hash_, key_seed_, first_key_;
};

}  // namespace
}  // namespace jaxflash::cpu
