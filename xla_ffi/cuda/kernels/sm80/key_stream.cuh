// Streams the keys and values that a QueryBlock can see through shared memory, from dense arrays or from pages.
#pragma once

#include "sm80/query_block.cuh"
#include "sm80/widening.cuh"

namespace jaxflash::cuda::sm80 {

inline constexpr int kInElement = kEightBits ? 2 : 1;  // numbers in one element of a tile
using KeyTile = Tile<kKeys, kHeadWidth / kInElement, Either<kEightBits, BytePair, Element>>;
using ValueTile =
    Tile<kKeys, (kValuesInKeys ? kHeadWidth : kValueWidth) / kInElement, Either<kEightBits, BytePair, Element>>;

// Each step takes its keys and its values, in the order that kKeysLead says. Taking one frees the other's buffer, so
// all buffers but one are always being filled. With kValuesInKeys, a stage is one buffer. The whole block calls every
// function.
template <bool kKeysLead>
class KeyStream {
 public:
  static constexpr int kStageBytes = KeyTile::kBytes + (kValuesInKeys ? 0 : ValueTile::kBytes),
                       kBytes = kStages * kStageBytes;

  // Visits every `splits`-th tile. `fetch_own` starts the block's other copies behind the first of the stream's.
  template <typename FetchOwn>
  DEVICE KeyStream(const Params& p, const QueryBlock& block, u32 memory, FetchOwn fetch_own, int split = 0,
                   int splits = 1)
      : p_(p),
        block_(block),
        memory_(memory),
        rows_(p, block.batch, block.sequence, block.kv_head),
        tokens_(block.tokens(p)),
        span_(shown_to<Side::kQuery>(p, block.batch, tokens_)),
        walk_(tile_start(p, block.batch, tokens_.begin, span_.begin, kKeys, kTasks && kBatchInvariant && kHasSegments) +
                  split * kKeys,
              splits * kKeys, span_.end) {
#pragma unroll
    for (int stage = 0; stage <= kAhead; ++stage) ahead_[stage] = look_ahead();
#pragma unroll
    for (int stage = 0; stage < kStages - kValuesInKeys; ++stage) {
      // The branches also keep later addresses from being worked out before the first copy.
      const bool exists = walk_.includes(ahead_[stage].step);
      if (exists) fetch<kKeysLead>(ahead_[stage], stage);
      if (stage == 0) fetch_own();
      commit_copies();
      if (stage + 1 == kStages || kValuesInKeys) continue;
      if (exists) fetch<!kKeysLead>(ahead_[stage], stage);
      commit_copies();
    }
  }

  DEVICE void await_own() const { await_copies<kPending>(); }

  DEVICE ~KeyStream() { await_copies(); }

  DEVICE bool more() const { return walk_.includes(ahead_[0].step); }
  DEVICE int first_key() const { return ahead_[0].step.index; }
  DEVICE bool mixed() const { return ahead_[0].step.mixed; }

  DEVICE View<KeyTile> take_keys() { return {take<true>(), 0, 0, anew(lane_index())}; }
  DEVICE View<ValueTile> take_values() {
    return {kValuesInKeys ? tile<false>(stage_) : take<false>(), 0, 0, anew(lane_index())};
  }

  // Starts loading the scales of the present tile of an 8-bit cache. A key that is not read may have a NaN there.
  template <bool kOfKeys>
  DEVICE auto scales() const {
    constexpr bool kByRow = kOfKeys ? kKeyRowScales : kValueRowScales;
    LoadedScales<kByRow> scales{};
    if constexpr (kByRow) {
#pragma unroll
      for (int i = 0; i < kKeysPerLane; ++i) {
        if (covers(span_, own_key(ahead_[0], i))) scales.own[i] = KeyRows::scale<kOfKeys>(p_, own_row(ahead_[0], i));
      }
    } else if constexpr (kEightBits && kOfKeys) {
      scales.own[0] = __ldg(p_.key_head_scales + block_.batch * p_.kv_heads + block_.kv_head);
    }
    return scales;
  }

  DEVICE void advance() {
#pragma unroll
    for (int stage = 0; stage < kAhead; ++stage) ahead_[stage] = ahead_[stage + 1];
    ahead_[kAhead] = look_ahead();
    if constexpr (kStages > 1) stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
  }

 private:
  static constexpr int kKeysPerLane = ceil_div(kKeys, 32);
  static_assert(!(kPaged || kEightBits) || kKeysPerLane <= 2);
  static constexpr int kPending = (kValuesInKeys ? kStages : 2 * kStages) - 2;  // buffers, behind the one being taken
  static_assert(kPending >= 0 && (kKeysLead || !kValuesInKeys));
  static constexpr int kAhead = kStages + kPaged;

  struct Ahead {
    Step step;
    int pages[kKeysPerLane];  // of this lane's keys, read early so that no copy waits for the table
  };

  DEVICE Ahead look_ahead() {
    Ahead ahead{walk_.next([&](int first) { return content(first); })};
#pragma unroll
    for (int i = 0; i < kKeysPerLane; ++i) ahead.pages[i] = rows_.page(p_, own_key(ahead, i));
    return ahead;
  }

  DEVICE static int own_key(const Ahead& ahead, int i) { return ahead.step.index + 32 * i + lane_index(); }
  DEVICE u32 own_row(const Ahead& ahead, int i) const { return rows_.row(p_, own_key(ahead, i), ahead.pages[i]); }

  DEVICE u32 content(int first) const {
    const int heads = mask_varies_by_head(p_) ? p_.group : 1;
    u32 all = 0;
#pragma unroll 1
    for (int head = 0; head < heads; ++head)
      all |= tile_content(p_, block_.batch, block_.kv_head * p_.group + head, tokens_, {first, first + kKeys});
    return all;
  }

  template <bool kOfKeys>
  DEVICE auto tile(int stage) const {
    if constexpr (kOfKeys) {
      return KeyTile{memory_ + stage * kStageBytes};
    } else {
      return ValueTile{memory_ + stage * kStageBytes + (kValuesInKeys ? 0 : KeyTile::kBytes)};
    }
  }

  template <bool kOfKeys>
  DEVICE void fetch(const Ahead& ahead, int stage) const {
    constexpr int kSize = kOfKeys ? kHeadSize : kValueSize;
    const u32 first = ahead.step.index;
    if constexpr (kPaged || kEightBits) {
      u32 rows[kKeysPerLane];
#pragma unroll
      for (int i = 0; i < kKeysPerLane; ++i) rows[i] = own_row(ahead, i);
      const void* array = kOfKeys ? p_.key : KeyRows::values(p_);
      const u32 stride = kOfKeys ? kSize : p_.value_row_size;
      tile<kOfKeys>(stage).template fetch<kSize / kInElement>(array, stride / kInElement, [&](u32 row) {
        return Source{__shfl_sync(kAllLanes, row < 32 ? rows[0] : rows[kKeysPerLane - 1], row % 32),
                      covers(span_, first + row)};
      });
    } else {
      fetch_tokens<kSize>(tile<kOfKeys>(stage), kOfKeys ? p_.key : p_.value, block_.batch, p_.keys, p_.kv_heads,
                          block_.kv_head, first, span_);
    }
  }

  template <bool kOfKeys>
  DEVICE auto take() const {
    await_copies<kPending>();
    tile<kOfKeys>(stage_).settle();
    __syncthreads();
    if constexpr (kOfKeys == kKeysLead) {
      fetch<kValuesInKeys || !kOfKeys>(ahead_[kStages - 1], (stage_ ? stage_ : kStages) - 1);
    } else {
      fetch<!kOfKeys>(ahead_[kStages], stage_);
    }
    commit_copies();
    return tile<kOfKeys>(stage_);
  }

  const Params& p_;
  const QueryBlock block_;
  const u32 memory_;
  const KeyRows rows_;
  const Span tokens_, span_;
  Walk walk_;
  Ahead ahead_[kAhead + 1];
  int stage_ = 0;
};

}  // namespace jaxflash::cuda::sm80
