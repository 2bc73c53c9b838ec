// Work that is divided on the device: see common/tasks.cu. The host and NVRTC both compile this file.
#pragma once

#include "common/params.h"

namespace jaxflash::cuda {

inline constexpr int kListingThreads = 1024;
inline constexpr int kTaskBytes = 32;
inline constexpr int kTaskWaves = 4;  // keys are split until the tasks would fill the card this many times

// Some queries of one sequence, and a share of the keys that they see. All heads have the same tasks.
struct alignas(16) Task {
  Span tokens;
  int batch, sequence;
  int split, splits;
  int slot;  // with several splits: where the first of them keeps its partial rows
};
static_assert(sizeof(Task) == kTaskBytes);

struct TaskCounts {
  int tasks, merges;
  int drawn;  // a counter for persistent blocks
};

struct Tasks {
  Task *list, *merges;  // the latter has the first task of each tile that is split
  TaskCounts* counts;
  Partials partials;  // [slots, tile_tokens, heads]
  int tile_tokens, tile_keys;
  int least_key_tiles;  // of a split
  Span counts_taken;    // of new tokens. A sequence with more or fewer is left to another list.
  int tiles;            // the most tiles of queries in a batch entry
  int wave;             // tasks that the card runs at once
  int slots;
};

}  // namespace jaxflash::cuda
