// How both passes cut up their work, and the copying of keys and values into the cache.
//
// A task holds a chunk of rows in the second-level cache and streams tiles of keys past it. Each tile meets the rows
// that see it one block at a time, in the first-level cache.
#pragma once

#include "cpu/kernels/elements.h"
#include "cpu/kernels/matrix.h"

namespace jaxflash::cpu {
namespace {

constexpr int kTileKeys = 64;
constexpr int kTileVectors = kTileKeys / kLanes;
constexpr int64_t kBlockRows = 48;
constexpr int64_t kChunkFloats = 96 * 1024;

// The most rows in a chunk, when each needs this many floats.
inline int64_t ChunkCapacity(int64_t floats_per_row) {
  return std::clamp<int64_t>(kChunkFloats / floats_per_row / kBlockRows, 4, 16) * kBlockRows;
}

// One of `parts` nearly equal shares of a range.
inline Range Share(Range whole, int64_t part, int64_t parts) {
  return {whole.begin + whole.size() * part / parts, whole.begin + whole.size() * (part + 1) / parts};
}

inline Range TilesOf(Range keys) { return {keys.begin / kTileKeys, CeilDiv(keys.end, kTileKeys)}; }
inline Range KeysOf(int64_t tile) { return {tile * kTileKeys, (tile + 1) * kTileKeys}; }

inline float ScaleOf(const Problem& p, const Row& row) { return p.scales ? p.scale * p.scales[row.head] : p.scale; }

// Copies a chunk's queries, times the scale. Those that see nothing become zero, as they may hold NaN.
inline void ReadQueries(const Problem& p, const Chunk& chunk, View queries) {
  for (size_t i = 0; i < chunk.rows.size(); ++i) {
    const Row& row = chunk.rows[i];
    if (row.keys.empty()) {
      queries.From(i).Clear(1);
    } else {
      ReadRow(p.query, p.dtype, row.index, p.head_size, ScaleOf(p, row), queries[i]);
    }
  }
}

// Up to kTileKeys consecutive keys of a chunk's unit, dense or paged. Nothing else of the cache is read.
class Tile {
 public:
  Tile(const Problem& p, const Chunk& chunk, Range keys) : dtype_(p.dtype), size_(keys.size()) {
    for (int64_t key = keys.begin; key < keys.end;) {
      int64_t token = chunk.batch * p.keys + key, end = keys.end;
      if (p.page_table) {
        const int64_t page = std::clamp<int64_t>(p.page_table[token / p.page_size], 0, p.pages - 1);
        const int64_t within_page = token % p.page_size;
        token = page * p.page_size + within_page;
        end = std::min(end, key - within_page + p.page_size);
      }
      for (; key < end; ++key, ++token) indices_[key - keys.begin] = token * p.kv_heads + chunk.kv_head;
    }
    // Whole vectors are transposed, and the spare lanes repeat a key that is safe to read.
    std::fill(indices_ + size_, indices_ + RoundUp(size_, kLanes), indices_[size_ - 1]);
  }

  // To [keys, size].
  void Copy(const void* array, int64_t size, View target) const {
    for (int64_t key = 0; key < size_; ++key) ReadRow(array, dtype_, indices_[key], size, 1, target[key]);
  }

  // To [size rounded up to whole vectors, keys].
  void CopyTransposed(const void* array, int64_t size, View target) const {
    WithType(array, dtype_, [&](auto* rows) {
      for (int64_t key = 0; key < size_; key += kLanes) {
        for (int64_t i = 0; i < size; i += kLanes) {
          Floats square[kLanes];
          if (size - i >= kLanes) {
#pragma GCC unroll 16
            for (int lane = 0; lane < kLanes; ++lane)
              square[lane] = Read(rows + indices_[key + lane] * size + i, kLanes);
            StoreTransposed(square, {target[i] + key, target.stride});
          } else {
            StoreRagged(rows + i, size, size - i, key, {target[i] + key, target.stride});
          }
        }
      }
    });
  }

 private:
  static JAXFLASH_INLINE void StoreTransposed(Floats (&square)[kLanes], View target) {
    Transpose(square);
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) Store(target[lane], square[lane]);
  }

  template <typename T>
  void StoreRagged(const T* rows, int64_t size, int64_t count, int64_t key, View target) const {
    Floats square[kLanes];
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) square[lane] = Read(rows + indices_[key + lane] * size, count);
    StoreTransposed(square, target);
  }

  DType dtype_;
  int64_t size_;
  int64_t indices_[kTileKeys];  // into [tokens, KV heads]
};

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
