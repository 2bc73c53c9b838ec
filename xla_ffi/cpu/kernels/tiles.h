// Tiles of keys: finding those that a chunk sees, bringing them into the cache, and multiplying rows with them.
#pragma once

#include "cpu/kernels/chunks.h"

namespace jaxflash::cpu {
namespace {

// An array that has a row for each key and KV head.
struct Stored {
  const void* array;
  int64_t size;                                               // how much of each row is read
  int64_t row_size = size;                                    // how much there is
  int64_t shift = 0;                                          // in rows, from where the key lies
  const float *head_scales = nullptr, *row_scales = nullptr;  // with 8 bits, one of these
};

inline Stored Keys(const Problem& p) {
  return {p.key, p.head_size, p.head_size, 0, p.key_head_scales, p.key_row_scales};
}

inline Stored Values(const Problem& p) {
  return {p.value, p.value_size, p.value_row_size, p.pool.side, p.value_head_scales, p.value_row_scales};
}

// Up to kTileKeys consecutive keys of a chunk's unit, dense or paged. Nothing else of the cache is read.
class Tile {
 public:
  // The first tile that the chunk sees among every `step`-th of `candidates`. Empty if there is none.
  Tile(const Problem& p, const Chunk& chunk, Range candidates, int64_t step = 1)
      : run_rows(chunk.run.queries.size() * (p.heads / p.kv_heads)),
        dtype_(p.key_dtype),
        unit_(chunk.batch * p.kv_heads + chunk.kv_head) {
    for (number = candidates.begin; number < candidates.end; number += step) {
      const Range seen = keys = chunk.KeysOf(number) & chunk.keys;
      first_block = NextBlock(chunk, keys, 0, kBlockRows);
      if (empty()) continue;
      // A row's sum depends on which lane each key has.
      if (p.batch_invariant) keys.begin = chunk.KeysOf(number).begin;
      Locate(p, chunk, seen);
      break;
    }
  }

  bool empty() const { return first_block.empty(); }

  void Prefetch(const Stored& stored, Prefetcher& prefetcher) const {
    const int64_t width = ByteWidth(dtype_);
    for (int64_t key = 0; key < keys.size() && !empty(); ++key)
      prefetcher.Add(static_cast<const char*>(stored.array) + Start(stored, key) * width, stored.size * width);
  }

  // To [keys rounded up to whole vectors, size].
  void Copy(const Stored stored, View target, Prefetcher& prefetcher) const {
    WithStoredType(stored.array, dtype_, [&](auto* rows) {
      for (int64_t key = 0; key < RoundUp(keys.size(), kLanes); ++key) {
        prefetcher.Advance(4 * stored.size / kLanes);
        for (int64_t i = 0; i < stored.size; i += kLanes)
          Store(target[key] + i, ReadTrue(rows, stored, key, i, stored.size - i));
      }
    });
  }

  // To [size, keys], both rounded up to whole vectors.
  void CopyTransposed(const Stored stored, View target, Prefetcher& prefetcher) const {
    WithStoredType(stored.array, dtype_, [&](auto* rows) {
      for (int64_t key = 0; key < keys.size(); key += kLanes) {
        for (int64_t i = 0; i < stored.size; i += kLanes) {
          prefetcher.Advance(8 * kLanes);
          const View square_target{target[i] + key, target.stride};
          Floats square[kLanes];
          if (stored.size - i >= kLanes) {
#pragma GCC unroll 16
            for (int lane = 0; lane < kLanes; ++lane) square[lane] = ReadTrue(rows, stored, key + lane, i, kLanes);
            StoreTransposed(square, square_target);
          } else {
            CopyRagged(rows, stored, key, i, square_target);
          }
        }
      }
    });
  }

  int64_t number, run_rows;
  Range keys, first_block;

 private:
  // Lanes outside `seen` repeat a key that is safe to read.
  void Locate(const Problem& p, const Chunk& chunk, Range seen) {
    if (p.page_table) {
      LocateInPages(p, chunk, seen);
    } else {
      for (int64_t key = seen.begin; key < seen.end; ++key)
        indices_[key - keys.begin] = (chunk.batch * p.keys + key) * p.kv_heads + chunk.kv_head;
    }
    std::fill(indices_, indices_ + (seen.begin - keys.begin), indices_[keys.size() - 1]);
    std::fill(indices_ + keys.size(), indices_ + RoundUp(keys.size(), kLanes), indices_[keys.size() - 1]);
  }

  void LocateInPages(const Problem& p, const Chunk& chunk, Range seen) {
    const PoolLayout& pool = p.pool;
    const int32_t* table = p.page_table + (chunk.batch * p.sequences + chunk.run.sequence) * (p.keys / p.page_size);
    const int64_t layer = p.layer ? std::clamp<int64_t>(p.layer[chunk.batch], 0, pool.layers - 1) : 0;
    for (int64_t key = seen.begin; key < seen.end;) {
      const int64_t page = std::clamp<int64_t>(table[key / p.page_size], 0, pool.pages - 1);
      const int64_t first = layer * pool.layer + page * pool.page + chunk.kv_head * pool.head;
      for (int64_t slot = key % p.page_size; slot < p.page_size && key < seen.end; ++slot, ++key)
        indices_[key - keys.begin] = first + slot * pool.slot;
    }
  }

  int64_t Start(const Stored& stored, int64_t key) const { return (indices_[key] + stored.shift) * stored.row_size; }

  // One vector of a key's row, from column `i` on.
  template <typename T>
  JAXFLASH_INLINE Floats ReadTrue(const T* rows, const Stored& stored, int64_t key, int64_t i, int64_t count) const {
    const Floats x = Read(rows + Start(stored, key) + i, count);
    if constexpr (sizeof(T) > 1) return x;
    return x * (stored.row_scales ? stored.row_scales[indices_[key] + stored.shift] : stored.head_scales[unit_]);
  }

  static JAXFLASH_INLINE void StoreTransposed(Floats (&square)[kLanes], View target) {
    Transpose(square);
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) Store(target[lane], square[lane]);
  }

  template <typename T>
  void CopyRagged(const T* rows, const Stored& stored, int64_t key, int64_t i, View target) const {
    Floats square[kLanes];
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) square[lane] = ReadTrue(rows, stored, key + lane, i, stored.size - i);
    StoreTransposed(square, target);
  }

  DType dtype_;
  int64_t unit_;
  int64_t indices_[kTileKeys];  // of the keys' rows
};

// Takes the dot products of rows with a tile's keys, or with its values. Transposing the tile makes that a matrix
// product, but does not pay for the few rows of decoding. The two ways round differently.
class TileDots {
 public:
  TileDots(const Problem& p, const Stored& stored)
      : stored_(stored),
        always_transposes_(p.batch_invariant),
        tile_(kTileKeys, stored.size),
        transposed_(RoundUp(stored.size, kLanes), kTileKeys) {}

  void Read(const Tile& tile, Prefetcher& prefetcher) {
    keys_ = tile.keys.size();
    transposes_ = always_transposes_ || tile.run_rows > kFewRows;
    if (transposes_) {
      tile.CopyTransposed(stored_, transposed_, prefetcher);
    } else {
      tile.Copy(stored_, tile_, prefetcher);
    }
  }

  // Sets `dots` [count, keys] from `rows` [count, size].
  void Take(View rows, int64_t count, View dots, Prefetcher& prefetcher) const {
    if (transposes_) return Multiply({dots, rows, transposed_, count, keys_, stored_.size, Update::kSet}, prefetcher);
    for (int64_t key = 0; key < keys_; key += kLanes) {
      for (int64_t row = 0; row < count; ++row) {
        prefetcher.Advance(stored_.size + 4 * kLanes);
        Store(dots[row] + key, DotWithEach(rows[row], tile_.From(key), stored_.size));
      }
    }
  }

 private:
  static constexpr int64_t kFewRows = 16;

  Stored stored_;
  int64_t keys_ = 0;
  bool always_transposes_, transposes_ = false;
  Matrix tile_, transposed_;
};

}  // namespace
}  // namespace jaxflash::cpu
