#include "cuda/sm90_maps.h"

#include <array>
#include <cstring>
#include <limits>

#include "cuda/driver.h"

namespace jaxflash::cuda {
namespace {

constexpr int64_t kElementBytes = 2;
constexpr int kSlabColumns = 64;

TensorMap Encode(const void* base, std::array<int64_t, 5> sizes, std::array<int64_t, 4> byte_strides,
                 std::array<int, 5> box) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  JAXFLASH_DRIVER(cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, const_cast<void*>(base),
                  reinterpret_cast<const cuuint64_t*>(sizes.data()),
                  reinterpret_cast<const cuuint64_t*>(byte_strides.data()),
                  reinterpret_cast<const cuuint32_t*>(box.data()), steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  TensorMap opaque;
  std::memcpy(&opaque, &map, sizeof(map));
  return opaque;
}

}  // namespace

// The engine gives zeros beyond an axis's size, but that size is fixed here, and only the device knows the lengths.
// So with lengths, token j is read at (2^30 - length + j, batch * tokens + length, 2^30): out of bounds exactly when
// j >= length. The first two of these axes step by rows, and the third takes 2^30 rows off again by wrapping around
// 2^64. Padding, which may hold NaN, is thus never loaded. (A base address before the array would fault.)
TensorMap TokenMap(const TokenArray& array, int box_tokens, int box_heads) {
  const int64_t head_bytes = array.size * kElementBytes, row_bytes = array.heads * head_bytes;
  const std::array box{kSlabColumns, box_heads, box_tokens, 1, 1};
  if (!array.has_lengths) {
    return Encode(array.data, {array.size, array.heads, array.tokens, 1, array.batch},
                  {head_bytes, row_bytes, row_bytes, array.tokens * row_bytes}, box);
  }
  return Encode(array.data, {array.size, array.heads, kCutAxis, array.batch * array.tokens + 1, kCutAxis + 1},
                {head_bytes, row_bytes, row_bytes, (int64_t{1} << 34) - row_bytes}, box);
}

// The same trick cuts off each box: of the keys from a row on, n are read at (n, 2^30 - n, row, 2^30).
TensorMap PoolMap(const Problem& p, const void* data, int64_t first_row, int64_t size, int64_t row_size, int box_keys) {
  const int64_t row_bytes = row_size * kElementBytes, slot_bytes = p.pool.slot * row_bytes;
  return Encode(static_cast<const char*>(data) + first_row * row_bytes,
                {size, box_keys + 1, kCutAxis, std::numeric_limits<int32_t>::max(), kCutAxis + 1},
                {slot_bytes, slot_bytes, row_bytes, (int64_t{1} << 34) - slot_bytes},
                {kSlabColumns, 1, box_keys, 1, 1});
}

// Rows may be padded beyond the keys, to end on 16 bytes.
TensorMap BiasMap(const Problem& p, const void* data, int box_queries) {
  const int64_t columns = p.bias_layout.columns, plane = p.queries * columns, plane_bytes = plane * kElementBytes;
  return Encode(data, {columns, p.queries, p.bias_layout.elements / plane, 1, 1},
                {columns * kElementBytes, plane_bytes, plane_bytes, plane_bytes}, {kSlabColumns, box_queries, 1, 1, 1});
}

}  // namespace jaxflash::cuda
