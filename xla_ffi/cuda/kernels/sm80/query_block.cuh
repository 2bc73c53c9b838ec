// The query rows that a block owns. Rows count tokens and, within a token, the heads that share one KV head: so a group
// of heads shares each read of the keys, and a tile covers few positions.
#pragma once

#include "common/slices.cuh"
#include "common/softmax.cuh"
#include "sm80/lines.cuh"
#include "sm80/tile.cuh"
#include "sm80/walk.cuh"

namespace jaxflash::cuda::sm80 {

// Each warp has kStrips strips of 16 rows. With two slices, neighbouring warps find the same scores.
inline constexpr int kStrips = kQueries * kSlices / kWarps / 16;

DEVICE int own_slice() { return warp_index() % kSlices; }

using QueryLines = Lines<Side::kQuery, kStrips>;

struct QueryRow {
  int token, head;
};

struct QueryBlock {
  int batch, kv_head;
  u32 first_row;
  int sequence = 0, end_token = 0;  // of a task. Its rows from that token on are treated as beyond the arrays.

  // With causal attention, the last rows take longest.
  DEVICE static QueryBlock last_first(const Params& p, const Order& order) {
    const Place place = place_of_block(order);
    return {int(place.unit / p.kv_heads), int(place.unit % p.kv_heads), (order.tiles - 1 - place.tile) * kQueries};
  }

  DEVICE QueryRow row(const Params& p, u32 index) const {
    const int token = (first_row + index) / p.group;
    return {kTasks && token >= end_token ? p.queries : token, kv_head * p.group + int((first_row + index) % p.group)};
  }

  DEVICE Span tokens(const Params& p) const {
    return {row(p, 0).token, min(row(p, kQueries - 1).token + 1, kTasks ? end_token : p.queries)};
  }

  DEVICE static u32 first_of_warp() { return warp_index() / kSlices * kStrips * 16; }

  // Calls visit(strip, half, row) for each row that this thread holds a part of. Its token may be past the last.
  template <typename Visit>
  DEVICE void for_own_rows(const Params& p, Visit visit) const {
    const u32 first = first_of_warp() + anew(lane_index()) / 4;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int half = 0; half < 2; ++half) visit(strip, half, row(p, first + 16 * strip + 8 * half));
    }
  }

  DEVICE auto describe(const Params& p) const {
    return [&](QueryLines::Array& lines) {
      for_own_rows(p, [&](int strip, int half, QueryRow row) {
        lines[strip][half].set_token(p, batch, row.token);
        lines[strip][half].set_head(p, batch, row.head);
      });
    };
  }

  // From an array [batch, queries, heads, kSize].
  template <int kSize, typename Whole>
  DEVICE void fetch(const Params& p, const Whole& tile, const void* array) const {
    const int present = length<Side::kQuery>(p, batch);
    tile.template fetch<kSize>(static_cast<const Element*>(array) + row_index(p, anew(batch), 0, 0) * kSize, kSize,
                               [&](u32 index) {
                                 const QueryRow own = row(p, index);
                                 return Source{u32(own.token) * p.heads + own.head, own.token < present};
                               });
  }

  // A row's place in such an array, or null if it has none.
  template <int kSize>
  DEVICE Element* destination(const Params& p, void* array, QueryRow row) const {
    if (row.token >= p.queries) return nullptr;
    return static_cast<Element*>(array) + row_index(p, batch, row.token, row.head) * kSize;
  }
};

}  // namespace jaxflash::cuda::sm80
