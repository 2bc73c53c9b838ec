// How both passes cut up their work.
//
// A task holds a chunk of rows in an outer cache and streams tiles of keys past it. Each tile meets the rows that see
// it one block at a time, in an inner one.
#pragma once

#include "cpu/kernels/elements.h"
#include "cpu/kernels/matrix.h"

namespace jaxflash::cpu {
namespace {

constexpr int64_t kFewestRows = 48;  // that are worth a task
#ifdef JAXFLASH_AVX2
// Its products pass over a block in narrow strips, and gain more from long strips than from a closer cache.
constexpr int64_t kBlockRows = 96, kChunkFloats = 192 * 1024;
#else
constexpr int64_t kBlockRows = 48, kChunkFloats = 96 * 1024;
#endif

// The most rows in a chunk, when each needs this many floats.
inline int64_t ChunkCapacity(int64_t floats_per_row) {
  return std::clamp<int64_t>(kChunkFloats / floats_per_row, 192, 768) / kBlockRows * kBlockRows;
}

// One of `parts` nearly equal shares of a range.
inline Range Share(Range whole, int64_t part, int64_t parts) {
  return {whole.begin + whole.size() * part / parts, whole.begin + whole.size() * (part + 1) / parts};
}

inline Range KeysOf(int64_t tile) { return {tile * kTileKeys, (tile + 1) * kTileKeys}; }

inline float ScaleOf(const Problem& p, const Row& row) { return p.scales ? p.scale * p.scales[row.head] : p.scale; }

// For a loop over a chunk's rows that has reached row `i`: fetches a later row of an array shaped like the queries.
JAXFLASH_INLINE void LookAhead(const Problem& p, const Chunk& chunk, size_t i, const void* array, int64_t size) {
  constexpr size_t kDistance = 8;
  if (i + kDistance >= chunk.rows.size()) return;
  const int64_t bytes = size * ByteWidth(p.dtype);
  Prefetch(static_cast<const char*>(array) + chunk.rows[i + kDistance].index * bytes, bytes);
}

// Copies a chunk's queries, times the scale. Those that see nothing become zero, as they may hold NaN.
inline void ReadQueries(const Problem& p, const Chunk& chunk, View queries) {
  for (size_t i = 0; i < chunk.rows.size(); ++i) {
    const Row& row = chunk.rows[i];
    LookAhead(p, chunk, i, p.query, p.head_size);
    if (row.keys.empty()) {
      queries.From(i).Clear(1);
    } else {
      ReadRow(p.query, p.dtype, row.index, p.head_size, ScaleOf(p, row), queries[i]);
    }
  }
}

// One T for each index, made when it is first used.
template <typename T>
class Lazy {
 public:
  explicit Lazy(int64_t count) : items_(count) {}

  template <typename... Arguments>
  T& Get(int64_t index, const Arguments&... arguments) {
    if (!items_[index]) items_[index].reset(new T(arguments...));
    return *items_[index];
  }

  T& operator[](int64_t index) { return *items_[index]; }

 private:
  std::vector<std::unique_ptr<T>> items_;
};

}  // namespace
}  // namespace jaxflash::cpu
