// The kernels for x86 processors with AVX2 and FMA.
#include "cpu/kernels.h"

#ifdef __x86_64__
#define JAXFLASH_AVX2

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "cpu/kernels/backward.h"
#include "cpu/kernels/forward.h"
#include "cpu/kernels/tangent.h"

const jaxflash::cpu::Kernels jaxflash::cpu::kAvx2 = {Forward, Tangent, Backward};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
