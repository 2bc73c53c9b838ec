// Number types and single instructions on them, for every architecture since Ampere.
#pragma once

#define DEVICE __device__ __forceinline__

namespace jaxflash::cuda {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};

struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

template <typename A, typename B>
inline constexpr bool kSame = false;
template <typename A>
inline constexpr bool kSame<A, A> = true;

template <bool kFirst, typename A, typename B>
struct Choice {
  using Type = A;
};
template <typename A, typename B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, typename A, typename B>
using Either = typename Choice<kFirst, A, B>::Type;

inline constexpr u32 kAllLanes = ~0u;
inline constexpr int kIntMax = 0x7FFFFFFF;
inline constexpr float kFloatMax = 3.402823466e38f;
inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
DEVICE int clamp(int x, int low, int high) { return min(max(x, low), high); }
DEVICE float infinity() { return __uint_as_float(0x7F800000); }
DEVICE int lane_index() { return threadIdx.x % 32; }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float to_float(f16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

// Two 16-bit numbers in one register, `low` at the lower address.
template <typename T>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kSame<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(kSame<T, f16>);
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename T>
DEVICE float2 unpack(u32 pair) {
  if constexpr (kSame<T, bf16>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  return {to_float(f16{u16(pair)}), to_float(f16{u16(pair >> 16)})};
}

}  // namespace jaxflash::cuda
