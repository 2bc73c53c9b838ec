// Registers on their way through shared memory, from each thread of one warpgroup to its twin in another.
#pragma once

#include "ptx/numbers.cuh"

namespace jaxflash::cuda {

template <typename T, int N>
struct Parcel {
  struct alignas(16) Four {
    T a, b, c, d;
  } fours[N / 4][128];

  DEVICE void put(const T (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 4)
      fours[i / 4][threadIdx.x % 128] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
  }

  DEVICE void get(T (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const Four four = fours[i / 4][threadIdx.x % 128];
      values[i] = four.a, values[i + 1] = four.b, values[i + 2] = four.c, values[i + 3] = four.d;
    }
  }
};

}  // namespace jaxflash::cuda
