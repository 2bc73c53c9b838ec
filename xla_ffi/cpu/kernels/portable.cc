// The kernels for any processor, on vectors of 128 bits: NEON on Arm, SSE2 on x86.
#include "cpu/kernels/backward.h"
#include "cpu/kernels/forward.h"
#include "cpu/kernels/tangent.h"

const jaxflash::cpu::Kernels jaxflash::cpu::kPortable = {Forward, Tangent, Backward};
