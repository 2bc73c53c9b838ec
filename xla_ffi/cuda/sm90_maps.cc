#include "cuda/sm90_maps.h"

#include <array>
#include <cstring>

#include "cuda/driver.h"

namespace jaxflash::cuda {
namespace {

constexpr int64_t kElementBytes = 2;
constexpr int kSlabColumns = 64;

TensorMap Encode(uintptr_t base, std::array<int64_t, 5> sizes, std::array<int64_t, 4> byte_strides,
                 std::array<int, 5> box) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  JAXFLASH_DRIVER(cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, reinterpret_cast<void*>(base),
                  reinterpret_cast<const cuuint64_t*>(sizes.data()),
                  reinterpret_cast<const cuuint64_t*>(byte_strides.data()),
                  reinterpret_cast<const cuuint32_t*>(box.data()), steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  TensorMap opaque;
  std::memcpy(&opaque, &map, sizeof(map));
  return opaque;
}

}  // namespace

// The engine gives zeros beyond an axis's size, but that size is fixed here. So with lengths the map starts `tokens`
// rows early and has a fourth axis that also steps by rows. Token j is then read at (j + tokens - length, length):
// the same address, and out of bounds exactly when j >= length. Padding, which may hold NaN, is never loaded.
TensorMap TokenMap(const TokenArray& array, int box_tokens, int box_heads) {
  const int64_t head_bytes = array.size * kElementBytes, row_bytes = array.heads * head_bytes;
  const int64_t shifts = array.has_lengths ? array.tokens : 0;
  return Encode(reinterpret_cast<uintptr_t>(array.data) - shifts * row_bytes,
                {array.size, array.heads, array.tokens, shifts + 1, array.batch},
                {head_bytes, row_bytes, row_bytes, array.tokens * row_bytes},
                {kSlabColumns, box_heads, box_tokens, 1, 1});
}

TensorMap BiasMap(const Params& p, int64_t elements, int box_queries) {
  const int64_t plane_bytes = p.bias_strides.plane * kElementBytes;
  return Encode(reinterpret_cast<uintptr_t>(p.bias), {p.keys, p.queries, elements / p.bias_strides.plane, 1, 1},
                {p.keys * kElementBytes, plane_bytes, plane_bytes, plane_bytes}, {kSlabColumns, box_queries, 1, 1, 1});
}

}  // namespace jaxflash::cuda
