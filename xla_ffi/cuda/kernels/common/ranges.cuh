// Which keys a query can see, and which queries can see a key: windows, lengths, offsets and segments as one range.
#pragma once

#include "common/drafts.cuh"
#include "config.h"
#include "ptx/numbers.cuh"

namespace jaxflash::cuda {

// The side whose tokens are the rows of a score tile. The other side's are its columns.
enum class Side { kQuery, kKey };

template <Side kSide>
inline constexpr Side kOther = kSide == Side::kQuery ? Side::kKey : Side::kQuery;

template <Side kSide>
DEVICE int capacity(const Params& p) {
  return kSide == Side::kQuery ? p.queries : p.keys;
}

template <Side kSide>
DEVICE const int* lengths_of(const Params& p) {
  return !kHasLengths ? nullptr : kSide == Side::kQuery ? p.query_lengths : p.key_lengths;
}

template <Side kSide>
DEVICE int length(const Params& p, int batch) {
  const int* lengths = lengths_of<kSide>(p);
  return lengths ? clamp(lengths[batch], 0, capacity<kSide>(p)) : capacity<kSide>(p);
}

template <Side kSide>
DEVICE const int* segment_ids(const Params& p, int batch) {
  return (kSide == Side::kQuery ? p.query_segments : p.key_segments) + i64(batch) * capacity<kSide>(p);
}

DEVICE int offset_at(const Params& p, i64 index) {
  if (!kHasLengths || !p.offsets) return p.offset;
  return clamp(p.offset + clamp(p.offsets[index], -2 * kMaxOffset, 2 * kMaxOffset), -kMaxOffset, kMaxOffset);
}

// How far a token's window reaches before and after the column at distance zero.
struct Window {
  int before, after;
};

template <Side kSide>
DEVICE Window window_of(const Params& p, int batch) {
  const int left = kHasTracedWindow && p.left_sides ? p.left_sides[batch] : p.left;
  const int right = kHasTracedWindow && p.right_sides ? p.right_sides[batch] : p.right;
  return kSide == Side::kQuery ? Window{left, right} : Window{right, left};
}

// A segment's span whose `end` is stored complemented has other segments' tokens in it.
DEVICE Span encode_segment_span(int begin, int end, bool holes) { return {begin, holes ? ~end : end}; }

// What one token can see of the other side.
struct Reach {
  Span span;   // {0, 0} if nothing
  int center;  // the column at distance zero
  bool holes;  // whether segment ids hide columns inside the span
  Draft draft;
};

// That of a query which lies at key `place` of a sequence with `length` keys. Calls with drafts are causal.
DEVICE Reach reach_among_drafts(const Params& p, int batch, int token, int length, int place, int left) {
  if (length == 0) return {};
  const int center = p.query_positions ? p.query_positions[i64(batch) * p.queries + token] : place;
  const Draft draft = Draft::of(p, batch, token, length, center - left);
  const Span span{max(0, min(center - left, draft.keys.begin)), draft.mask ? length : min(length, place + 1)};
  return {span.begin < span.end ? span : Span{}, center, false, draft};
}

template <Side kSide, bool kSegments>
DEVICE Reach reach_of(const Params& p, int batch, int token) {
  constexpr bool kQuery = kSide == Side::kQuery;
  const bool is_present = token < length<kSide>(p, batch);
  if (kSegments && !is_present) return {};
  Span span{0, length<kOther<kSide>>(p, batch)};
  bool holes = false;
  if constexpr (kSegments) {
    const Span segment = (kQuery ? p.key_spans : p.query_spans)[i64(batch) * capacity<kSide>(p) + token];
    holes = segment.end < 0;
    span = {segment.begin, min(span.end, holes ? ~segment.end : segment.end)};
  }
  // Offsets are equal throughout a segment, so a key takes that of its segment's first query.
  const int offset =
      offset_at(p, kSegments && p.offset_per_query ? i64(batch) * p.queries + (kQuery ? token : span.begin) : batch);
  const int center = (is_present ? token : 0) + (kQuery ? offset : -offset);
  const Window window = window_of<kSide>(p, batch);
  if constexpr (kSegments && kHasDrafts) return reach_among_drafts(p, batch, token, span.end, center, window.before);
  span.begin = max(span.begin, center - window.before);
  span.end = min(span.end, center + window.after + 1);
  return {is_present & (span.begin < span.end) ? span : Span{}, center, holes};
}

// The least span that holds all that `count` tokens from `first` can see, or {0, 0}. The whole warp calls this.
template <Side kSide, bool kSegments>
DEVICE Span reach_of_tile(const Params& p, int batch, int first, int count) {
  if constexpr (!kSegments) {
    constexpr bool kQuery = kSide == Side::kQuery;
    const int offset = offset_at(p, batch), shift = kQuery ? offset : -offset;
    const int end = min(first + count, length<kSide>(p, batch));
    const Window window = window_of<kSide>(p, batch);
    const Span span{max(0, first + shift - window.before),
                    min(length<kOther<kSide>>(p, batch), end + shift + window.after)};
    return first < end && span.begin < span.end ? span : Span{};
  }
  Span all{kIntMax, 0};
#pragma unroll 1
  for (int token = first + lane_index(); token < first + count; token += 32) {
    const Span span = reach_of<kSide, kSegments>(p, batch, token).span;
    if (span.end > 0) all = {min(all.begin, span.begin), max(all.end, span.end)};
  }
  const int end = __reduce_max_sync(kAllLanes, all.end);
  return {min(__reduce_min_sync(kAllLanes, all.begin), end), end};
}

// The start of the tile of `width` keys that holds `key`, which the queries from `token` on see. Batch invariance needs
// the tiles to count from the start of the sequence, wherever that lies in the arrays.
DEVICE int tile_start(const Params& p, int batch, int token, int key, int width, bool by_sequence) {
  const int origin = by_sequence && key > 0 ? p.key_spans[i64(batch) * p.queries + token].begin : 0;
  return origin + (key - origin) / width * width;
}

// Which [queries, keys] plane of a bias or mask belongs to a batch entry and head.
DEVICE int plane_index(const Strides& strides, int batch, int head) {
  int index = head * strides.head;
  u32 rest = batch;
#pragma unroll 1
  for (int axis = 0; axis < strides.batch_axes; ++axis) {
    index += rest % strides.batch_size[axis] * strides.batch[axis];
    rest /= strides.batch_size[axis];
  }
  return index;
}

DEVICE i64 plane_offset(const Strides& strides, int batch, int head) {
  return plane_index(strides, batch, head) * strides.plane;
}

// What a part of the boolean mask holds: neither (it is empty), either or both.
inline constexpr u32 kSomeTrue = 1, kSomeFalse = 2;

// The summary of a batch entry's and head's mask, from common/summaries.cu.
DEVICE const u8* mask_cells_of(const Params& p, int batch, int head) {
  return p.mask_cells + i64(plane_index(p.mask_strides, batch, head)) * p.mask_cell_rows * p.mask_cell_columns;
}

// What the mask may hold in a tile. Spans may overhang the mask's end.
DEVICE u32 mask_content(const Params& p, const u8* cells, Span queries, Span keys) {
  const int last_row = p.mask_cell_rows - 1, last_column = p.mask_cell_columns - 1;
  u32 content = 0;
#pragma unroll 1
  for (int row = min(queries.begin / kMaskCell, last_row); row <= min((queries.end - 1) / kMaskCell, last_row); ++row) {
#pragma unroll 1
    for (int column = min(keys.begin / kMaskCell, last_column); column <= min((keys.end - 1) / kMaskCell, last_column);
         ++column)
      content |= cells[i64(row) * p.mask_cell_columns + column];
  }
  return content;
}

}  // namespace jaxflash::cuda
