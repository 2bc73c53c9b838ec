// The passes, compiled once for each instruction set.
//
// The files in kernels/ include this header before they switch the instruction set, and no other library header after.
// Inline library code is therefore always baseline code, whichever copy of it the linker keeps.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <map>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu/bytecode.h"
#include "cpu/threads.h"
#include "cpu/visibility.h"
#include "problem.h"

namespace jaxflash::cpu {

struct Kernels {
  void (*forward)(const ForwardProblem&, const ModCode&, const Threads&);
  void (*tangent)(const ForwardProblem&, const ModCode&, const Threads&);
  void (*backward)(const BackwardProblem&, const ModCode&, const Threads&);
};

extern const Kernels kAvx512, kAvx2, kPortable;

}  // namespace jaxflash::cpu
