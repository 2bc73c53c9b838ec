// The warp-wide matrix product (mma.sync) and the moves around it, for every architecture since Ampere.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/shared.cuh"

namespace jaxflash::cuda {

// Whether `store_matrices` and `atomic_add_four` exist.
inline constexpr bool kSinceHopper = __CUDA_ARCH__ >= 900;
inline constexpr bool kSinceAda = __CUDA_ARCH__ >= 890;

// sum[16 x 8] += left[16 x 16] * right[16 x 8], in 4, 4 and 2 registers.
template <typename T>
DEVICE void mma(float* sum, const u32* left, const u32* right) {
#define JAXFLASH_MMA(types)                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types           \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "    \
      "{%0, %1, %2, %3};"                                      \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if constexpr (kSame<T, bf16>) {
    JAXFLASH_MMA("bf16.bf16");
  } else {
    JAXFLASH_MMA("f16.f16");
  }
#undef JAXFLASH_MMA
}

// The same number, which the compiler takes for a new one. So it computes again what follows from that number, instead
// of holding the earlier results in registers throughout a loop.
DEVICE u32 anew(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}

DEVICE char* dynamic_shared_memory() {
  extern __shared__ __align__(128) char dynamic_memory[];
  return dynamic_memory;
}

DEVICE void read_vector(u32* to, u32 address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

DEVICE void write_vector(u32 address, const u32* from) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(from[0]), "r"(from[1]), "r"(from[2]),
               "r"(from[3])
               : "memory");
}

DEVICE void write_word(u32 address, u32 word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

// Needs kSinceHopper.
DEVICE void atomic_add_four(float* to, const float* x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
}

}  // namespace jaxflash::cuda
