// One attention call as native code sees it: sizes, options and pointers. jaxflash/core/spec.py explains each of them.
// Arrays are dense and row-major, with the batch axes flattened into one. A null pointer is an absent array.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "table.h"

namespace jaxflash {

enum class DType { kBFloat16, kFloat16, kFloat32, kBool, kInt32 };

inline size_t ByteWidth(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : dtype == DType::kBool ? 1 : 2;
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

struct Problem : OperandArrays, StaticOptions, Layouts<Broadcast> {
  int64_t batch, queries, keys, heads, kv_heads, head_size, value_size;
  DType dtype;
  bool offset_per_query;  // whether `offsets` is [batch, queries] rather than [batch]

  // When paged, key and value are [pages, page_size, kv_heads, size], and `keys` is what one row of the table holds.
  int64_t pages;

  void* scratch;
  size_t scratch_bytes;
};

struct ForwardProblem : Problem, OutputArrays {};

struct BackwardProblem : Problem, OutputArrays, CotangentArrays, GradientArrays {
  DType d_bias_dtype;  // float32, unless the backend asked for another
};

}  // namespace jaxflash
