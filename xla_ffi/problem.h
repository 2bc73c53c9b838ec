// One attention call as native code sees it: sizes, options and pointers. jaxflash/core/spec.py explains each of them.
// Arrays are dense and row-major, with the batch axes flattened into one. A null pointer is an absent array.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "table.h"

namespace jaxflash {

enum class DType { kBFloat16, kFloat16, kFloat32, kBool, kInt32, kFloat8E4M3, kFloat8E5M2, kInt8 };

inline size_t ByteWidth(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 1;
}

// How an array that broadcasts to [batch, heads, queries, keys] lies in memory. Strides count elements, and are zero
// on broadcast axes. Partitioning may leave spare copies along such an axis: they are not read, and their gradient is
// zero, so a gradient buffer is cleared over all its `elements`. An array with one axis after its heads is one row of
// `columns` keys.
struct Broadcast {
  struct Axis {
    int64_t size, stride;
  };
  std::vector<Axis> batch_axes;  // innermost first, with neighbours merged where they can be
  int64_t head_stride = 0, query_stride = 0, key_stride = 0;
  int64_t rows = 1, columns = 1, elements = 0;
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

// How a pool of pages lies in memory: see jaxflash/core/pool.py. Strides count rows, each one head of one token.
struct PoolLayout {
  int64_t layers, pages;
  int64_t layer, page, slot, head;
  int64_t side;  // from a key to its value, where one pool holds both
};

struct Problem : OperandArrays, StaticOptions, Layouts<Broadcast>, TangentArrays {
  int64_t batch, queries, keys, heads, kv_heads, head_size, value_size;
  DType dtype, key_dtype;  // keys and values share the second
  bool offset_per_query;   // whether `offsets` is [batch, queries] rather than [batch]

  // When paged, `keys` is what one row of the table holds, and each batch entry has `sequences` such rows.
  PoolLayout pool;
  int64_t sequences;
  int64_t draft_width;     // the columns of `draft_mask`
  int64_t value_row_size;  // more than `value_size` where values are the first columns of keys

  void* scratch;
  size_t scratch_bytes;
};

struct ForwardProblem : Problem, OutputArrays {};

struct BackwardProblem : Problem, OutputArrays, CotangentArrays, GradientArrays {
  DType d_bias_dtype;  // float32, unless the backend asked for another
};

}  // namespace jaxflash
