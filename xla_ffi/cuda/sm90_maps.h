// Tensor maps, through which Hopper's copy engine reads and writes tiles. All have five axes and 16-bit elements.
#pragma once

#include <cstdint>

#include "cuda/kernels/sm90/params.h"
#include "problem.h"

namespace jaxflash::cuda {

// An array [batch, tokens, heads, size].
struct TokenArray {
  const void* data;
  int64_t batch, tokens, heads, size;
  bool has_lengths;  // whether a load must give zeros beyond a length that only the device knows
};

TensorMap TokenMap(const TokenArray& array, int box_tokens, int box_heads = 1);

// Of the keys or the values in a pool of pages, whose rows have `size` columns and are `row_size` apart.
TensorMap PoolMap(const Problem& problem, const void* data, int64_t first_row, int64_t size, int64_t row_size,
                  int box_keys);

// Of a bias, or its gradient, whose planes are whole and whose rows are multiples of 16 bytes.
TensorMap BiasMap(const Problem& problem, const void* data, int box_queries);

}  // namespace jaxflash::cuda
