// The argument that every kernel takes. The host and NVRTC both compile this file, so it includes only
// xla_ffi/table.h, which lists the arrays and the static options.
#pragma once

#include "table.h"

namespace jaxflash::cuda {

inline constexpr int kMaxBatchAxes = 6;    // of a bias or mask, once neighbours are merged
inline constexpr int kSegmentCell = 32;    // tokens whose least and greatest segment id are kept together
inline constexpr int kMaskCell = 64;       // side of the squares that a mask is summarised in
inline constexpr int kSummaryWarps = 4;    // in a block of the kernels that write those
inline constexpr int kMergeWarps = 4;      // in a block of the kernels that merge splits
inline constexpr int kStatsPadding = 128;  // row statistics are padded to a multiple of this many queries

inline constexpr int kOverhang = 256;       // how far a tile may reach beyond the last token
inline constexpr int kLimbs = 9;            // of a sum in functions/exact_sums.cuh
inline constexpr int kRoundedAtOnce = 256;  // by a block of the kernel that rounds those
inline constexpr int kClearingThreads = 256;

// Memory for common/clearing.cuh, counted in 32 bits.
struct Words {
  void* start;
  long long count;
};

// How an array that broadcasts to [batch, heads, queries, keys] lies in memory. Broadcast axes have stride zero.
struct Strides {
  int batch_axes;
  int batch_size[kMaxBatchAxes];   // innermost first
  int batch[kMaxBatchAxes], head;  // in planes
  long long plane;                 // the elements of one batch entry and head
  int query, key;
};

struct alignas(8) Span {
  int begin, end;
};
inline constexpr int kSpanBytes = 8;
static_assert(sizeof(Span) == kSpanBytes);

// As PoolLayout in xla_ffi/problem.h. The API keeps a pool under 2^31 rows.
struct PoolStrides {
  int layers, pages;
  unsigned layer, page, slot, head, side;
};

// Rows of attention over a share of their keys: see common/splits.cuh.
struct Partials {
  float* outputs;  // [rows, value size], not yet normalised
  float* softmax;  // [rows, 2]: the pivot and the sum
};

struct Params : OperandArrays,
                StaticOptions,
                OutputArrays,
                CotangentArrays,
                GradientArrays,
                KernelLayouts<Strides>,
                TangentArrays {
  int batch, queries, keys, heads, kv_heads, group;
  int offset_per_query;
  float inverse_softcap;
  PoolStrides pool;
  int sequences;       // rows of the page table, for each batch entry
  int value_row_size;  // more than the value size where values are the first columns of keys
  int draft_width;

  // Written by common/summaries.cu.
  Span *query_cells, *key_cells;  // [batch, cells]: the ids in a cell are in [begin, end], both included
  Span *key_spans, *query_spans;  // [batch, queries] and [batch, keys]: where a token's segment is on the other side
  unsigned char* mask_cells;      // [mask planes, mask_cell_rows, mask_cell_columns]
  int mask_cell_rows, mask_cell_columns;

  // [batch, heads, padded_queries], written at the start of the backward pass: see common/row_stats.cuh.
  float *stat_lse, *stat_delta, *stat_max, *stat_d_scale;
  int padded_queries;

  long long* exact_sums[kMaxTail];  // with `reproducible`: kLimbs for each element of `d_captured`
};

}  // namespace jaxflash::cuda
