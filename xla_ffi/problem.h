// One attention call as native code sees it: sizes, options and pointers. jaxflash/core/spec.py explains each of them.
// Arrays are dense and row-major, with the batch axes flattened into one. A null pointer is an absent array.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace jaxflash {

inline constexpr int32_t kMaxOffset = 1 << 29;  // clamp `offset + offsets[...]` to plus or minus this

enum class DType { kBFloat16, kFloat16, kFloat32, kBool };

inline size_t ByteWidth(DType dtype) { return dtype == DType::kFloat32 ? 4 : dtype == DType::kBool ? 1 : 2; }

// How an array that broadcasts to [batch, heads, queries, keys] lies in memory. Strides count elements, and are zero
// on broadcast axes. Partitioning may leave spare copies along such an axis: they are not read, and their gradient is
// zero, so a gradient buffer is cleared over all its `elements`.
struct Broadcast {
  struct Axis {
    int64_t size, stride;
  };
  std::vector<Axis> batch_axes;  // innermost first, with neighbours merged where they can be
  int64_t head_stride = 0, query_stride = 0, key_stride = 0;
  int64_t elements = 0;
  DType dtype = DType::kFloat32;

  // How many different [queries, keys] planes a call with so many heads reads.
  int64_t Planes(int64_t heads) const {
    int64_t planes = head_stride ? heads : 1;
    for (const Axis& axis : batch_axes) planes *= axis.stride ? axis.size : 1;
    return planes;
  }

  int64_t BatchOffset(int64_t batch) const {
    int64_t offset = 0;
    for (const Axis& axis : batch_axes) {
      offset += batch % axis.size * axis.stride;
      batch /= axis.size;
    }
    return offset;
  }
};

struct Problem {
  int64_t batch, queries, keys, heads, kv_heads, head_size, value_size;
  DType dtype;

  float scale, softcap;         // a softcap of zero is none
  int32_t left, right, offset;  // a window side of 2^30 is unbounded
  uint32_t dropout_threshold;
  float keep_scale;  // 1 / (1 - dropout rate)
  bool reproducible;

  const void *query, *key, *value;  // [batch, tokens, heads, size]
  const void* bias;
  const uint8_t* mask;
  Broadcast bias_layout, mask_layout;
  const float *sinks, *alibi_slopes, *scales;  // [batch, heads]
  const uint32_t* dropout_seeds;               // [batch, heads, 4]
  const int32_t *query_lengths, *key_lengths;  // [batch]
  const int32_t* offsets;                      // [batch, queries] or [batch]
  bool offset_per_query;
  const int32_t *query_segments, *key_segments;  // [batch, tokens]

  // When paged, key and value are [pages, page_size, kv_heads, size], and `keys` is what one row of the table holds.
  const int32_t* page_table;  // [batch, keys / page_size]
  int64_t page_size, pages;

  void* scratch;
  size_t scratch_bytes;
};

struct ForwardProblem : Problem {
  void* out;
  float *lse, *row_max;  // [batch, queries, heads]
};

struct BackwardProblem : Problem {
  const void *out, *d_out;
  const float *lse, *row_max, *d_lse;  // [batch, queries, heads]
  void *d_query, *d_key, *d_value;
  void* d_bias;  // laid out like the bias
  DType d_bias_dtype;
  float *d_sinks, *d_scales;  // [batch, heads]
};

}  // namespace jaxflash
