// What the Hopper kernels take beside Params. The host and NVRTC both compile this file.
#pragma once

#include "common/tasks.h"

namespace jaxflash::cuda {

inline constexpr int kMaxSharedBytes = 232448;  // 227 KiB, all that one block may have
inline constexpr int kBiasQueries = 128;        // in a tile of the kernel for the bias's gradient
inline constexpr int kFp8Keys = 128;            // in a tile of the fp8 kernel: one row of the swizzle
inline constexpr int kBandRows = 128;           // in a step of the backward kernel for narrow windows
inline constexpr int kCuts = 4;                 // see sm90/counters.cuh
inline constexpr int kHeldPerCut = 8;
inline constexpr int kCounterBytes = 12;

struct Counters {
  int drawn, present, cut_plus_one;
};
static_assert(sizeof(Counters) == kCounterBytes);

// Division of numbers below 2^31 by multiplication.
struct Divisor {
  unsigned value, multiplier, shift;
};

// The order of the work: see sm90/schedule.cuh.
struct Schedule {
  int jobs, tiles, sections;
  int paired;
  Counters* counters;  // unless each block has just one job
  int* sorted;         // where jobs are first sorted by length
  Divisor section_jobs, section_units, last_section_units;
  Divisor inner_units;  // units per batch entry, or the batch if `batch_inner`
  int batch_inner;
};

inline constexpr int kCutAxis = 1 << 30;  // the size of the token axis in a map that is cut off at a length

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// Of the queries, keys or values.
struct OperandMap : TensorMap {
  using TensorMap::operator=;
  TensorMap tangent;  // see sm90/moving.cuh
};

// For the kernels that give a block some queries, and walk their keys.
struct QueryMajor {
  OperandMap query, key, value;
  TensorMap bias, out, d_out, result;
  Schedule schedule;
  Divisor group;
  int packed_heads, warpgroup_tokens;  // a warpgroup's 64 rows are so many heads of one group, for so many tokens
  int row_to_token;                    // 2^16 / packed_heads, rounded up
  void* fp8_values;                    // [batch, KV heads, tiles]: see sm90/fp8_values.cuh
  Tasks tasks;                         // in place of the schedule, of which only `inner_units` is then set
  unsigned zero;                       // see Stationary::keep_alive
  float cap_terms[3];                  // of a capped score in base 2, by odd powers of the dot product
};

// How the last jobs are shared, so that all blocks finish together.
struct Tail {
  int whole_jobs;  // each later job is dealt out in `shares`
  int draws;       // the whole jobs and the shares together
  Divisor shares;
};

// For the kernel that gives a block some keys, and walks their queries.
struct KeyMajor {
  OperandMap query, key, value;
  TensorMap bias, d_out;
  Schedule schedule;
  Tail tails[kCuts];
  int has_cuts;      // or else only the first counts
  int common_draws;  // that are the same in all of them
  int multiprocessors;
  unsigned zero;    // see Stationary::keep_alive
  int heads_inner;  // whether the walk visits all heads of a group before the next query tile
  int alternates;   // whether every other tile is walked from its first query
  int is_reproducible;
  float* d_query_sums;  // [batch, heads, padded queries / 16], each 16 x head size in fragment order
  float* key_sums;      // [tiles that are dealt out in shares, slots], each dK and dV in fragment order
  int slots;            // 1, or one for each share where the order of sums must be fixed
  int slice;            // of the columns, which this launch sums
};

// For the kernel that gives a block a tile of the bias's gradient.
struct BiasMajor {
  TensorMap query, key, value, d_out, bias, d_bias;
  int tiles;    // of all the bias's planes
  int sharers;  // how many pairs of batch entry and head share a plane
  int shares;   // how many blocks they are dealt out to
  float* sums;  // with several shares: [shares, tiles], each a whole tile
  Counters* counters;
};

// The runs of each batch entry and KV head.
struct BandCut {
  int runs, run_steps, longer_runs;  // the first runs have one step more
};

// For the backward kernel of narrow windows, which gives a block one run of tokens.
struct Band {
  TensorMap query, key, value, out, d_out;
  BandCut cuts[kCuts];
  Counters* counters;  // unless all cuts are the same
  int multiprocessors;
  float* seams;  // the sums that runs have in common
};

}  // namespace jaxflash::cuda
