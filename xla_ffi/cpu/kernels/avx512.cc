// The kernels for x86 processors with AVX-512.
#include "cpu/kernels.h"

#ifdef __x86_64__
#define JAXFLASH_AVX512

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c")
#endif

#include "cpu/kernels/backward.h"
#include "cpu/kernels/forward.h"
#include "cpu/kernels/tangent.h"

const jaxflash::cpu::Kernels jaxflash::cpu::kAvx512 = {Forward, Tangent, Backward};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
