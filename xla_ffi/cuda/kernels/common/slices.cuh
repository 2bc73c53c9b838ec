// A thread has registers for a sum of 256 columns. So a call with wider heads makes each sum in two slices of columns.
#pragma once

#include "common/fragment.cuh"
#include "config.h"

namespace jaxflash::cuda {

// The slices of kSize columns are equally wide, and start on a multiple of 64, so they may overlap or overhang.
template <int kSize>
struct Slice {
  static constexpr int kSecondStart = kSlices > 1 && kSize > 128 ? ceil_div(kSize, 64) / 2 * 64 : 0;
  static constexpr int kSecondSize = kSize - kSecondStart;
  static constexpr int kWidth = round_up(kSecondSize > kSecondStart ? kSecondSize : kSecondStart, 16);

  DEVICE static int start(int slice) { return slice * kSecondStart; }

  // Like `store_row`, where `to` is the whole row's start. The second slice stores what both hold.
  template <typename T>
  DEVICE static void store(T* to, const float (&values)[kWidth / 2], int row, float scale, int slice) {
    if (kSlices == 1 || slice) {
      store_row<kSecondSize>(kSecondStart && to ? to + kSecondStart : to, values, row, scale);
    } else if constexpr (kSecondStart > 0) {
      store_row<kSecondStart>(to, values, row, scale);
    }
  }
};

}  // namespace jaxflash::cuda
