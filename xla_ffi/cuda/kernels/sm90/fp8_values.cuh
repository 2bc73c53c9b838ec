// The values as fp8 products need them. Such a product cannot transpose, so a first pass lays each tile of values out
// with its keys along the rows, exactly as it will lie in shared memory.
#pragma once

#include "sm90/params.h"
#include "sm90/tile.cuh"

namespace jaxflash::cuda {

struct Fp8Values {
  using Transposed = Tile<kValueWidth, kFp8Keys / 2>;  // a Tile's columns have 16 bits, and so hold two keys

  Transposed transposed;
  float key_scales[kFp8Keys], value_scales[kFp8Keys];  // where each token has its own

  DEVICE static Fp8Values* stored(const Params& p, const QueryMajor& plan, int batch, int kv_head, int first_key) {
    const i64 unit = i64(batch) * p.kv_heads + kv_head;
    return static_cast<Fp8Values*>(plan.fp8_values) + unit * ceil_div(p.keys, kFp8Keys) + u32(first_key) / kFp8Keys;
  }

  // A thread holds the scores of keys 2q, 2q + 1, 8 + 2q and 9 + 2q out of 16, and a product takes its weights to be
  // those of places 4q to 4q + 3. Putting the keys in that order spares the weights any shuffle.
  DEVICE static constexpr int key_at(int place) { return place / 4 * 2 + place % 2 + place / 2 % 2 * 8; }

  // A block's share of the first pass. Keys beyond the length may hold NaN, and become zeros.
  DEVICE void fill(const Params& p, int batch, int kv_head, int first_key) {
    const int present = length<Side::kKey>(p, batch) - first_key;
    const auto row = [&](int key) { return (i64(batch) * p.keys + first_key + key) * p.kv_heads + kv_head; };
    const int chunk = threadIdx.x % 8;
    for (int column = threadIdx.x / 8 * 4; column < kValueWidth; column += blockDim.x / 2) {
      u32 words[4][4] = {};
#pragma unroll
      for (int place = 0; place < 16; ++place) {
        const int key = 16 * chunk + key_at(place);
        const u32* from = static_cast<const u32*>(p.value) + (row(key) * kValueSize + column) / 4;
        const u32 four = key < present && column < kValueSize ? __ldg(from) : 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i][place / 4] |= (four >> 8 * i & 0xFF) << place % 4 * 8;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint4* const chunks = reinterpret_cast<uint4*>(transposed.bytes) + (column + i) * 8;
        chunks[chunk ^ (column + i) % 8] = {words[i][0], words[i][1], words[i][2], words[i][3]};
      }
    }
    for (int key = threadIdx.x; key < kFp8Keys; key += blockDim.x) {
      key_scales[key] = p.key_row_scales && key < present ? p.key_row_scales[row(key)] : 0;
      value_scales[key] = p.value_row_scales && key < present ? p.value_row_scales[row(key)] : 0;
    }
  }
};

}  // namespace jaxflash::cuda
