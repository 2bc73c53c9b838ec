// What both passes share where a whole sequence fits in one tile. Each warp has 16 queries of one head.
#pragma once

#include "common/line.cuh"
#include "common/sharers.cuh"
#include "sm80/tile.cuh"

namespace jaxflash::cuda::sm80 {

inline constexpr int kTokens = 16 * kWarps;

using HeadTile = Tile<kTokens, kHeadWidth>;
using ValueTile = Tile<kTokens, kValueWidth>;

DEVICE int own_query(int half) { return 16 * warp_index() + fragment_row(half); }

// Starts copying a head of an array with the queries' shape, or its KV head of one with the keys'.
template <Side kSide, int kSize, typename Whole>
DEVICE void fetch_head(const Params& p, const Whole& tile, const void* array, Sharer own) {
  constexpr bool kQuery = kSide == Side::kQuery;
  fetch_tokens<kSize>(tile, array, own.batch, capacity<kSide>(p), kQuery ? p.heads : p.kv_heads,
                      kQuery || !kGrouped ? own.head : own.head / p.group, 0, {0, length<kSide>(p, own.batch)});
}

// This thread's two queries. The mask is read here, so that the wait for it overlaps the wait for the tiles.
struct OwnQueries {
  Line<Side::kQuery> lines[2];
  RowBits<kTokens> visible[2];

  // The whole warp calls this.
  DEVICE OwnQueries(const Params& p, Sharer own) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      lines[half].set_token(p, own.batch, own_query(half));
      lines[half].set_head(p, own.batch, own.head);
    }
    const bool has_mask_rows = kHasMaskArray && !kMaskByKey && p.mask_strides.key;
#pragma unroll
    for (int half = 0; half < 2; ++half) visible[half] = lines[half].visible<kTokens>(p, 0, !has_mask_rows);
    if (has_mask_rows) apply_mask_rows();
  }

  // Sets the hidden values of a fragment of keys from `first` to minus infinity.
  template <int kValues>
  DEVICE void hide(float (&values)[kValues], int first) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = visible[row_of(i)][rank_of(first / 2 + i)] ? values[i] : -infinity();
  }

 private:
  // Reads only what is visible so far, which lies inside the mask. So all loads of a row can share one address.
  DEVICE void apply_mask_rows() {
    const u32 first = anew(column_of(0));
    u32 shown[kTokens / 2];
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const u8* row = lines[row_of(i)].mask + first;
      shown[i] = visible[row_of(i)][rank_of(i)] ? row[i / 4 * 8 + i % 2] : 0;
    }
    visible[0] = visible[1] = {};
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) visible[row_of(i)].words[0] += min(shown[i], 1u) << rank_of(i);
  }
};

// This thread's part of a plane of the bias. Its scattered loads cost more than a head's arithmetic, so a block reads
// it once for all the heads that it visits.
struct HeldBias {
  static constexpr bool kIsPacked = sizeof(BiasElement) == 2;
  using Word = Either<kIsPacked, u32, float>;
  Word words[kTokens / 2 / (1 + kIsPacked)];
  bool is_loaded = false;

  DEVICE void load(const Params& p, const Line<Side::kQuery> (&lines)[2]) {
    using Raw = Either<kIsPacked, unsigned short, float>;
    const auto raw = [&](int i) {
      return static_cast<const Raw*>(p.bias)[lines[row_of(i)].bias_index(p, column_of(i))];
    };
#pragma unroll
    for (int i = 0; kHasBias && i < kTokens / 2; i += 2) {
      if constexpr (kIsPacked) {
        words[i / 2] = u32(raw(i)) | u32(raw(i + 1)) << 16;
      } else {
        words[i] = raw(i), words[i + 1] = raw(i + 1);
      }
    }
    is_loaded = true;
  }

  template <typename Stored = BiasElement>
  DEVICE float operator[](int i) const {
    if constexpr (!kHasBias) {
      return 0;
    } else if constexpr (sizeof(Stored) == 2) {
      const float2 pair = unpack<Stored>(anew(words[i / 2]));
      return i % 2 ? pair.y : pair.x;
    } else {
      return words[i];
    }
  }
};

}  // namespace jaxflash::cuda::sm80
