// Tiles of keys: finding those that a chunk sees, bringing them into the cache, and multiplying rows with them.
#pragma once

#include "cpu/kernels/chunks.h"

namespace jaxflash::cpu {
namespace {

// Up to kTileKeys consecutive keys of a chunk's unit, dense or paged. Nothing else of the cache is read.
class Tile {
 public:
  // The first tile that the chunk sees among every `step`-th of `candidates`. Empty if there is none.
  Tile(const Problem& p, const Chunk& chunk, Range candidates, int64_t step = 1) : dtype_(p.dtype) {
    for (number = candidates.begin; number < candidates.end; number += step) {
      keys = KeysOf(number) & chunk.keys;
      first_block = NextBlock(chunk, keys, 0, kBlockRows);
      if (empty()) continue;
      Locate(p, chunk);
      break;
    }
  }

  bool empty() const { return first_block.empty(); }

  void Prefetch(const void* array, int64_t size, Prefetcher& prefetcher) const {
    const int64_t bytes = size * ByteWidth(dtype_);
    for (int64_t key = 0; key < keys.size() && !empty(); ++key)
      prefetcher.Add(static_cast<const char*>(array) + indices_[key] * bytes, bytes);
  }

  // To [keys rounded up to whole vectors, size].
  void Copy(const void* array, int64_t size, View target, Prefetcher& prefetcher) const {
    for (int64_t key = 0; key < RoundUp(keys.size(), kLanes); ++key) {
      prefetcher.Advance(4 * size / kLanes);
      ReadRow(array, dtype_, indices_[key], size, 1, target[key]);
    }
  }

  // To [size, keys], both rounded up to whole vectors.
  void CopyTransposed(const void* array, int64_t size, View target, Prefetcher& prefetcher) const {
    WithType(array, dtype_, [&](auto* rows) {
      for (int64_t key = 0; key < keys.size(); key += kLanes) {
        for (int64_t i = 0; i < size; i += kLanes) {
          prefetcher.Advance(8 * kLanes);
          const View square_target{target[i] + key, target.stride};
          Floats square[kLanes];
          if (size - i >= kLanes) {
#pragma GCC unroll 16
            for (int lane = 0; lane < kLanes; ++lane)
              square[lane] = Read(rows + indices_[key + lane] * size + i, kLanes);
            StoreTransposed(square, square_target);
          } else {
            CopyRagged(rows + i, size, size - i, key, square_target);
          }
        }
      }
    });
  }

  int64_t number;
  Range keys, first_block;

 private:
  void Locate(const Problem& p, const Chunk& chunk) {
    for (int64_t key = keys.begin; key < keys.end;) {
      int64_t token = chunk.batch * p.keys + key, end = keys.end;
      if (p.page_table) {
        const int64_t page = std::clamp<int64_t>(p.page_table[token / p.page_size], 0, p.pool.pages - 1);
        const int64_t within_page = token % p.page_size;
        token = page * p.page_size + within_page;
        end = std::min(end, key - within_page + p.page_size);
      }
      for (; key < end; ++key, ++token) indices_[key - keys.begin] = token * p.kv_heads + chunk.kv_head;
    }
    // The spare lanes of the last vector repeat a key that is safe to read.
    std::fill(indices_ + keys.size(), indices_ + RoundUp(keys.size(), kLanes), indices_[keys.size() - 1]);
  }

  static JAXFLASH_INLINE void StoreTransposed(Floats (&square)[kLanes], View target) {
    Transpose(square);
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) Store(target[lane], square[lane]);
  }

  template <typename T>
  void CopyRagged(const T* rows, int64_t size, int64_t count, int64_t key, View target) const {
    Floats square[kLanes];
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) square[lane] = Read(rows + indices_[key + lane] * size, count);
    StoreTransposed(square, target);
  }

  DType dtype_;
  int64_t indices_[kTileKeys];  // into [tokens, KV heads]
};

// Takes the dot products of rows with a tile's keys, or with its values. Transposing the tile makes that a matrix
// product, but does not pay for the few rows of decoding.
class TileDots {
 public:
  TileDots(const Problem& p, const void* array, int64_t size)
      : array_(array),
        size_(size),
        transposes_(RowsPerUnit(p) > kFewRows),
        tile_(transposes_ ? RoundUp(size, kLanes) : kTileKeys, transposes_ ? kTileKeys : size) {}

  void Read(const Tile& tile, Prefetcher& prefetcher) {
    keys_ = tile.keys.size();
    if (transposes_) {
      tile.CopyTransposed(array_, size_, tile_, prefetcher);
    } else {
      tile.Copy(array_, size_, tile_, prefetcher);
    }
  }

  // Sets `dots` [count, keys] from `rows` [count, size].
  void Take(View rows, int64_t count, View dots, Prefetcher& prefetcher) const {
    if (transposes_) return Multiply({dots, rows, tile_, count, keys_, size_, Update::kSet}, prefetcher);
    for (int64_t key = 0; key < keys_; key += kLanes) {
      for (int64_t row = 0; row < count; ++row) {
        prefetcher.Advance(size_ + 4 * kLanes);
        Store(dots[row] + key, DotWithEach(rows[row], tile_.From(key), size_));
      }
    }
  }

 private:
  static constexpr int64_t kFewRows = 16;

  const void* array_;
  int64_t size_, keys_ = 0;
  bool transposes_;
  Matrix tile_;
};

}  // namespace
}  // namespace jaxflash::cpu
