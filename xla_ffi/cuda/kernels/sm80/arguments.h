// What the handlers decide and the portable kernels follow. The host and NVRTC both compile this file.
#pragma once

#include "common/params.h"

namespace jaxflash::cuda::sm80 {

inline constexpr int kRoundingWarps = 4;  // in a block of the kernels that round the sums

// The product of these two fits 32 bits.
inline constexpr int kMaxSplitBudget = 1 << 12, kMaxSplitWeight = 1 << 19;

// One block for each tile of each unit (a head, say). Blocks start one section of units at a time, so that neighbours
// share data in L2, and by tile within a section, so that the longest work goes first.
struct Order {
  int units, tiles, section;
};

// Float32 sums that several blocks add to: see sm80/sums.cuh. Null where one block finishes the gradient itself.
struct Sums {
  float *query, *key, *value;
  int splits;  // blocks that share a tile of keys
  int planes;  // copies of `key` and `value`: one for each split if the order of additions must be fixed
  int padded_keys;
};

// The keys of each batch entry are dealt out to one or more splits, whose results are then merged.
struct Splits {
  int budget;          // splits to share among the batch entries by their lengths; zero gives each exactly one
  int even_budget;     // the same where no entry is much longer than the average
  unsigned most_jobs;  // splits times KV heads and row blocks, which the blocks take in turn
  int most;            // of one batch entry
  int row_blocks;      // blocks that hold one KV head's query rows
  Partials partials;   // [splits, queries, heads]
};

}  // namespace jaxflash::cuda::sm80
