// What the code that is generated for `score_mod` and `mask_mod` is made of: see jaxflash/core/expressions/format.py.
//
// Nothing here calls a subroutine, as exact division does for rare operands, since that would serialise wgmma.
#pragma once

#include "functions/modified.cuh"

namespace jaxflash::cuda::operations {

DEVICE int wrapping_add(int a, int b) { return u32(a) + u32(b); }
DEVICE int wrapping_sub(int a, int b) { return u32(a) - u32(b); }
DEVICE int wrapping_mul(int a, int b) { return u32(a) * u32(b); }
DEVICE int wrapping_abs(int a) { return a < 0 ? wrapping_sub(0, a) : a; }
DEVICE int floor_div(int a, int b) { return (u32(a ^ a >> 31) / u32(b)) ^ a >> 31; }
DEVICE int floor_mod(int a, int b) { return wrapping_sub(a, wrapping_mul(floor_div(a, b), b)); }

template <int kBits>
DEVICE int high_bits(int x) {
  return x >> kBits;
}

template <int kBits>
DEVICE int low_bits(int x) {
  return x & (1 << kBits) - 1;
}

// The compiler does not see for itself that these bits are the same for a whole fragment.
template <int kBits, int N>
DEVICE int high_bits(Aligned<N> x) {
  return high_bits<kBits>((1 << kBits) % N ? int(x) : x.start);
}

template <int kBits, int N>
DEVICE int low_bits(Aligned<N> x) {
  return (1 << kBits) % N ? low_bits<kBits>(int(x)) : low_bits<kBits>(x.start) + x.within;
}

DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Within two units of the last place.
DEVICE float quick_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// One step of Newton's method makes an exact quotient or root come out exact, which matters to a comparison.
DEVICE float refined(float guess, float residual, float slope) {
  const float better = fmaf(residual, quick_divide(1, slope), guess);
  return fabsf(better) <= kFloatMax ? better : guess;
}

DEVICE float divide(float a, float b) {
  const float guess = quick_divide(a, b);
  return refined(guess, fmaf(-b, guess, a), b);
}

DEVICE float square_root(float x) {
  float guess;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(guess) : "f"(x));
  return refined(guess, fmaf(-guess, guess, x), 2 * guess);
}

// An angle over pi, less its whole turns. sinf and cosf would take a stack frame for that.
DEVICE float half_turns(float angle) {
  const float turns = rintf(__fmul_rn(angle, 0.15915494f));
  return __fmul_rn(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), 0.31830987f);
}

// One batch entry's and head's part of a captured array. It has at most kBatchAxes batch axes.
template <typename T, int kArray, int kBatchAxes, bool kByHead>
struct Table {
  const T* start;

  DEVICE static Table of(const Params& p, int batch, int head) {
    const Strides& strides = p.captured_strides[kArray];
    const int of_head = kByHead ? head * strides.head : 0;
    const int plane =
        kBatchAxes > 1 ? plane_index(strides, batch, head) : of_head + (kBatchAxes ? batch * strides.batch[0] : 0);
    return {static_cast<const T*>(p.captured[kArray]) + i64(plane) * size(p)};
  }

  DEVICE static int size(const Params& p) { return p.captured_strides[kArray].plane; }
  DEVICE static int inside(const Params& p, int index) { return clamp(index, 0, size(p) - 1); }

  // A constant `offset` becomes part of the instruction. Unlike __ldg, this load may be moved, shared and dropped.
  DEVICE T at(int index, int offset = 0) const {
    T value;
    if constexpr (kSame<T, float>) {
      asm("ld.global.nc.f32 %0, [%1];" : "=f"(value) : "l"(start + index + offset));
    } else {
      asm("ld.global.nc.s32 %0, [%1];" : "=r"(value) : "l"(start + index + offset));
    }
    return value;
  }

  // Where an element is in the whole array, and in its gradient.
  DEVICE i64 place(const Params& p, int index) const {
    return start - static_cast<const T*>(p.captured[kArray]) + inside(p, index);
  }
};

}  // namespace jaxflash::cuda::operations
