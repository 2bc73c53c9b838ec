// Where the keys and values of one sequence and KV head lie, dense or in pages of any layout, and how they are scaled.
// A row is one head of one token. Any family can load through this.
#pragma once

#include "common/ranges.cuh"

namespace jaxflash::cuda {

inline constexpr bool kEightBits = sizeof(KeyElement) == 1;

class KeyRows {
 public:
  DEVICE KeyRows(const Params& p, int batch, int sequence, int kv_head) {
    if constexpr (kPaged) {
      table_row_ = batch * p.sequences + sequence;
      const int layer = p.layer ? clamp(p.layer[batch], 0, p.pool.layers - 1) : 0;
      first_ = layer * p.pool.layer + kv_head * p.pool.head;
    } else {
      first_ = u32(batch) * p.keys * p.kv_heads + kv_head;
    }
  }

  // What the table says of any key, even one beyond its end. Read this early, so that no copy waits for it.
  DEVICE int page(const Params& p, int key) const {
    if constexpr (!kPaged) return 0;
    return __ldg(p.page_table + i64(table_row_) * (p.keys / kPageSize) + u32(min(key, p.keys - 1)) / kPageSize);
  }

  // In `p.key`, and in `values(p)`.
  DEVICE u32 row(const Params& p, u32 key, int page) const {
    if constexpr (!kPaged) return first_ + key * p.kv_heads;
    return first_ + clamp(page, 0, p.pool.pages - 1) * p.pool.page + key % kPageSize * p.pool.slot;
  }

  DEVICE static const void* values(const Params& p) {
    return static_cast<const KeyElement*>(p.value) + i64(p.pool.side) * p.value_row_size;
  }

  // What a row of an 8-bit cache is multiplied by, where each row has a scale.
  template <bool kOfKeys>
  DEVICE static float scale(const Params& p, u32 row) {
    return __ldg(kOfKeys ? p.key_row_scales + row : p.value_row_scales + (row + p.pool.side));
  }

 private:
  u32 table_row_, first_;
};

}  // namespace jaxflash::cuda
