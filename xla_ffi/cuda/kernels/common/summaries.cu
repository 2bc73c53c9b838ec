// Summaries of the segment ids and the boolean mask, from which the attention kernels know which tiles to skip.
#include "common/ranges.cuh"

namespace jaxflash::cuda {

template <Side kSide>
DEVICE int cell_count(const Params& p) {
  return ceil_div(capacity<kSide>(p), kSegmentCell);
}

// The id of this lane's token in a cell, or a negative number if it is in no segment.
template <Side kSide>
DEVICE int id_in_cell(const Params& p, int batch, int cell) {
  const int token = cell * kSegmentCell + lane_index();
  return token < capacity<kSide>(p) ? segment_ids<kSide>(p, batch)[token] : -1;
}

template <Side kSide>
DEVICE Span* cells_of(const Params& p, int batch) {
  return (kSide == Side::kQuery ? p.query_cells : p.key_cells) + i64(batch) * cell_count<kSide>(p);
}

template <Side kSide>
DEVICE void summarise_cell(const Params& p, int batch, int cell) {
  const int id = id_in_cell<kSide>(p, batch, cell);
  const Span ids{__reduce_min_sync(kAllLanes, id), __reduce_max_sync(kAllLanes, id)};
  if (lane_index() == 0) cells_of<kSide>(p, batch)[cell] = ids;
}

// Finds, for each token of a cell, the first and last token of the other side that shares its id.
template <Side kSide>
DEVICE void find_spans(const Params& p, int batch, int cell) {
  constexpr Side kColumns = kOther<kSide>;
  constexpr int kRoundsAtOnce = 8;  // loads in flight
  const int id = id_in_cell<kSide>(p, batch, cell), cells = cell_count<kColumns>(p);
  const int least = __reduce_min_sync(kAllLanes, id < 0 ? kIntMax : id), greatest = __reduce_max_sync(kAllLanes, id);
  int begin = 0, end = 0, count = 0;
  // Takes in matches at `first` + `step` * (each set bit), of `step` tokens each. They come in any order.
  const auto found = [&](u32 matches, int first, int step) {
    if (!matches || id < 0) return;
    const int start = first + (__ffs(matches) - 1) * step;
    begin = count ? min(begin, start) : start;
    end = max(end, first + (32 - __clz(matches)) * step);
    count += __popc(matches) * step;
  };
  // The lanes among `among` whose `theirs` is this lane's id.
  const auto matching = [&](int theirs, u32 among) {
    u32 matches = 0;
    while (among) {
      const int value = __shfl_sync(kAllLanes, theirs, __ffs(among) - 1);
      const u32 equal = __ballot_sync(kAllLanes, theirs == value) & among;
      if (value == id) matches = equal;
      among &= ~equal;
    }
    return matches;
  };

  for (int start = 0; start < cells; start += 32 * kRoundsAtOnce) {
    Span ids[kRoundsAtOnce];
#pragma unroll
    for (int round = 0; round < kRoundsAtOnce; ++round) {
      const int other = start + 32 * round + lane_index();
      ids[round] = other < cells ? cells_of<kColumns>(p, batch)[other] : Span{-1, -1};
    }
#pragma unroll
    for (int round = 0; round < kRoundsAtOnce; ++round) {
      const int first = start + 32 * round;
      const u32 overlapping = __ballot_sync(kAllLanes, ids[round].begin <= greatest && least <= ids[round].end);
      const u32 uniform = __ballot_sync(kAllLanes, ids[round].begin == ids[round].end);
      found(matching(ids[round].begin, overlapping & uniform), first * kSegmentCell, kSegmentCell);
      for (u32 mixed = overlapping & ~uniform; mixed; mixed &= mixed - 1) {
        const int other = first + __ffs(mixed) - 1;
        found(matching(id_in_cell<kColumns>(p, batch, other), kAllLanes), other * kSegmentCell, 1);
      }
    }
  }
  const int token = cell * kSegmentCell + lane_index();
  Span* spans = (kSide == Side::kQuery ? p.key_spans : p.query_spans) + i64(batch) * capacity<kSide>(p);
  if (token < capacity<kSide>(p)) spans[token] = encode_segment_span(begin, end, count != end - begin);
}

// Gives each warp one cell: a batch entry's query cells, then its key cells.
template <typename OnQueries, typename OnKeys>
DEVICE void for_own_cell(const Params& p, OnQueries on_queries, OnKeys on_keys) {
  const int query_cells = cell_count<Side::kQuery>(p), cells = query_cells + cell_count<Side::kKey>(p);
  const i64 warp = i64(blockIdx.x) * kSummaryWarps + threadIdx.x / 32;
  const int batch = warp / cells, cell = warp % cells;
  if (batch >= p.batch) return;
  cell < query_cells ? on_queries(batch, cell) : on_keys(batch, cell - query_cells);
}

extern "C" __global__ __launch_bounds__(32 * kSummaryWarps) void summarise_segments(const __grid_constant__ Params p) {
  for_own_cell(
      p, [&](int batch, int cell) { summarise_cell<Side::kQuery>(p, batch, cell); },
      [&](int batch, int cell) { summarise_cell<Side::kKey>(p, batch, cell); });
}

extern "C" __global__ __launch_bounds__(32 * kSummaryWarps) void span_segments(const __grid_constant__ Params p) {
  for_own_cell(
      p, [&](int batch, int cell) { find_spans<Side::kQuery>(p, batch, cell); },
      [&](int batch, int cell) {
        if (p.query_spans) find_spans<Side::kKey>(p, batch, cell);
      });
}

// One block for each cell of the mask.
extern "C" __global__ __launch_bounds__(32 * kSummaryWarps) void summarise_mask(const __grid_constant__ Params p) {
  const Strides& strides = p.mask_strides;
  const int first_key = blockIdx.x % p.mask_cell_columns * kMaskCell;
  const int first_query = blockIdx.x / p.mask_cell_columns % p.mask_cell_rows * kMaskCell;
  const u8* plane = p.mask + blockIdx.x / p.mask_cell_columns / p.mask_cell_rows * strides.plane;
  const u8* column = plane + min(first_key + int(threadIdx.x) % kMaskCell, p.keys - 1) * i64(strides.key);
  bool some_true = false, some_false = false;
#pragma unroll 16
  for (int row = threadIdx.x / kMaskCell; row < kMaskCell; row += 32 * kSummaryWarps / kMaskCell) {
    const bool visible = column[min(first_query + row, p.queries - 1) * i64(strides.query)];
    some_true |= visible;
    some_false |= !visible;
  }
  const u32 content = (__syncthreads_or(some_true) ? kSomeTrue : 0) | (__syncthreads_or(some_false) ? kSomeFalse : 0);
  if (threadIdx.x == 0) p.mask_cells[blockIdx.x] = content;
}

}  // namespace jaxflash::cuda
