// Streams the keys and values that a QueryBlock can see through shared memory, from dense arrays or from pages.
#pragma once

#include "sm80/query_block.cuh"

namespace jaxflash::cuda::sm80 {

using KeyTile = Tile<kKeys, kHeadWidth>;
using ValueTile = Tile<kKeys, kValueWidth>;

// Each step takes its keys and its values, in the order that kKeysLead says. Taking one frees the other's buffer, so
// all buffers but one are always being filled. The whole block calls every function.
template <bool kKeysLead>
class KeyStream {
 public:
  static constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes, kBytes = kStages * kStageBytes;

  // Visits every `splits`-th tile. `fetch_own` starts the block's other copies behind the first of the stream's.
  template <typename FetchOwn>
  DEVICE KeyStream(const Params& p, const QueryBlock& block, u32 memory, FetchOwn fetch_own, int split = 0,
                   int splits = 1)
      : p_(p),
        block_(block),
        memory_(memory),
        tokens_(block.tokens(p)),
        span_(reach_of_tile<Side::kQuery, kHasSegments>(p, block.batch, tokens_.begin, tokens_.end - tokens_.begin)),
        walk_((span_.begin / kKeys + split) * kKeys, splits * kKeys, span_.end) {
#pragma unroll
    for (int stage = 0; stage <= kAhead; ++stage) ahead_[stage] = look_ahead();
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      // The branches also keep later addresses from being worked out before the first copy.
      const bool exists = walk_.includes(ahead_[stage].step);
      if (exists) fetch<kKeysLead>(ahead_[stage], stage);
      if (stage == 0) fetch_own();
      commit_copies();
      if (stage + 1 == kStages) break;
      if (exists) fetch<!kKeysLead>(ahead_[stage], stage);
      commit_copies();
    }
  }

  DEVICE void await_own() const { await_copies<2 * kStages - 2>(); }

  DEVICE ~KeyStream() { await_copies(); }

  DEVICE bool more() const { return walk_.includes(ahead_[0].step); }
  DEVICE int first_key() const { return ahead_[0].step.index; }
  DEVICE bool mixed() const { return ahead_[0].step.mixed; }

  DEVICE View<KeyTile> take_keys() { return {take<true>(), 0, 0, anew(lane_index())}; }
  DEVICE View<ValueTile> take_values() { return {take<false>(), 0, 0, anew(lane_index())}; }

  DEVICE void advance() {
#pragma unroll
    for (int stage = 0; stage < kAhead; ++stage) ahead_[stage] = ahead_[stage + 1];
    ahead_[kAhead] = look_ahead();
    if constexpr (kStages > 1) stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
  }

 private:
  static constexpr int kKeysPerLane = ceil_div(kKeys, 32);
  static_assert(!kPaged || kKeysPerLane <= 2);
  static constexpr int kAhead = kStages + kPaged;

  struct Ahead {
    Step step;
    int pages[kKeysPerLane];  // of this lane's keys, read early so that no copy waits for the table
  };

  DEVICE Ahead look_ahead() {
    Ahead ahead{walk_.next([&](int first) { return content(first); })};
    if constexpr (kPaged) {
      const int* table = p_.page_table + i64(block_.batch) * (p_.keys / kPageSize);
#pragma unroll
      for (int i = 0; i < kKeysPerLane; ++i)
        ahead.pages[i] = __ldg(table + u32(min(ahead.step.index + 32 * i + lane_index(), p_.keys - 1)) / kPageSize);
    }
    return ahead;
  }

  DEVICE u32 content(int first) const {
    const int heads = p_.mask_strides.head ? p_.group : 1;
    u32 all = 0;
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      const u8* cells = mask_cells_of(p_, block_.batch, block_.kv_head * p_.group + head);
      all |= mask_content(p_, cells, tokens_, {first, first + kKeys});
    }
    return all;
  }

  template <bool kOfKeys>
  DEVICE auto tile(int stage) const {
    if constexpr (kOfKeys) {
      return KeyTile{memory_ + stage * kStageBytes};
    } else {
      return ValueTile{memory_ + stage * kStageBytes + KeyTile::kBytes};
    }
  }

  template <bool kOfKeys>
  DEVICE void fetch(const Ahead& ahead, int stage) const {
    constexpr int kSize = kOfKeys ? kHeadSize : kValueSize;
    const void* array = kOfKeys ? p_.key : p_.value;
    const u32 first = ahead.step.index;
    if constexpr (kPaged) {
      u32 rows[kKeysPerLane];
#pragma unroll
      for (int i = 0; i < kKeysPerLane; ++i)
        rows[i] = clamp(ahead.pages[i], 0, p_.pages - 1) * kPageSize + (first + 32 * i + lane_index()) % kPageSize;
      const Element* head = static_cast<const Element*>(array) + block_.kv_head * kSize;
      tile<kOfKeys>(stage).template fetch<kSize>(head, p_.kv_heads * kSize, [&](u32 row) {
        return Source{__shfl_sync(kAllLanes, row < 32 ? rows[0] : rows[kKeysPerLane - 1], row % 32),
                      covers(span_, first + row)};
      });
    } else {
      fetch_tokens<kSize>(tile<kOfKeys>(stage), array, block_.batch, p_.keys, p_.kv_heads, block_.kv_head, first,
                          span_);
    }
  }

  template <bool kOfKeys>
  DEVICE auto take() const {
    await_copies<2 * kStages - 2>();
    tile<kOfKeys>(stage_).settle();
    __syncthreads();
    if constexpr (kOfKeys == kKeysLead) {
      fetch<!kOfKeys>(ahead_[kStages - 1], (stage_ ? stage_ : kStages) - 1);
    } else {
      fetch<!kOfKeys>(ahead_[kStages], stage_);
    }
    commit_copies();
    return tile<kOfKeys>(stage_);
  }

  const Params& p_;
  const QueryBlock block_;
  const u32 memory_;
  const Span tokens_, span_;
  Walk walk_;
  Ahead ahead_[kAhead + 1];
  int stage_ = 0;
};

}  // namespace jaxflash::cuda::sm80
