// Which keys each query sees: the one owner of windows, offsets, lengths, segments and drafts, for both passes.
//
// A unit is one batch entry and one KV head. Its rows are the queries of all the heads in its group, token by token,
// so that neighbouring rows see nearly the same keys and share each read of them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "problem.h"

namespace jaxflash::cpu {

constexpr int kTileKeys = 64;
// Reading a key costs as much as multiplying it with this many rows.
constexpr double kRowsPerRead = 16;

// What `mask_mod` does to the keys of a tile. Mixed stands for anything that its bounds cannot decide.
enum class TileClass : uint8_t { kHidden, kMixed, kFull };

struct Range {
  int64_t begin = 0, end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool Contains(Range other) const { return begin <= other.begin && other.end <= end; }
  Range operator&(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// Consecutive queries of one batch entry that share their keys: all of them, or one sequence of a ragged batch.
struct Run {
  int64_t batch;
  Range queries;
  int64_t length;        // no query sees a key from here on
  int64_t sequence = 0;  // its row of the entry's page table
  int64_t origin = 0;    // the key at which its first tile begins
};

struct Row {
  Range keys;                     // it sees none outside these
  const uint8_t* mask;            // by key; null if the mask hides none of them
  const int32_t* segments;        // by key; null if all of them belong to its segment
  const TileClass* tile_classes;  // by tile; null without `mask_mod`
  const uint8_t* draft;           // by new key; null unless its sequence is a draft
  int32_t segment, query, position;
  int64_t head;   // into [batch, heads]
  int64_t index;  // into [batch, queries, heads]
  int64_t bias_offset;
};

// Consecutive rows of one run and one KV head.
struct Chunk {
  Run run;
  int64_t batch, kv_head;
  std::vector<Row> rows;
  Range keys;                           // no row sees any outside these
  Range common_keys;                    // every row sees all of these
  std::vector<TileClass> tile_classes;  // with `mask_mod`: by tile for the whole chunk, and then those of the rows
  Range new_keys;                       // with a draft mask or positions: one for each of the run's queries
  const int32_t* positions = nullptr;   // by new key

  int64_t TileOf(int64_t key) const { return (key - run.origin) / kTileKeys; }
  Range Tiles() const { return keys.empty() ? Range{} : Range{TileOf(keys.begin), TileOf(keys.end - 1) + 1}; }
  Range KeysOf(int64_t tile) const { return {run.origin + tile * kTileKeys, run.origin + (tile + 1) * kTileKeys}; }
};

inline int64_t Units(const Problem& p) { return p.batch * p.kv_heads; }
inline int64_t RowsPerUnit(const Problem& p) { return p.queries * (p.heads / p.kv_heads); }

inline int64_t LeftSide(const Problem& p, int64_t batch) { return p.left_sides ? p.left_sides[batch] : p.left; }
inline int64_t RightSide(const Problem& p, int64_t batch) { return p.right_sides ? p.right_sides[batch] : p.right; }

class Visibility {
 public:
  explicit Visibility(const Problem& problem);

  // Every query is in one. With `batch_invariant`, each segment is a run too, whose tiles start where its keys do.
  std::vector<Run> Runs() const;

  Chunk Describe(const Run& run, int64_t kv_head, Range rows) const;
  Chunk Describe(int64_t unit, Range rows) const;  // of a call that is not ragged

 private:
  struct Segment {
    int32_t id;
    bool scattered;  // whether other ids lie among its keys
    Range keys;
  };

  std::vector<Segment> FindSegments(int64_t batch) const;
  const Segment* SegmentOf(int64_t batch, int64_t query) const;
  Row DescribeQuery(const Run& run, int64_t query) const;

  const Problem& p_;
  std::vector<std::vector<Segment>> segments_;  // for each batch entry, by id
};

// The next rows, from `first` on and at most `limit`, that are worth multiplying with these keys. Empty if none is.
Range NextBlock(const Chunk& chunk, Range keys, int64_t first, int64_t limit);

}  // namespace jaxflash::cpu
