// Lets a kernel start while the one before it ends (programmatic dependent launch). Before Hopper these do nothing.
#pragma once

#include "ptx/numbers.cuh"

namespace jaxflash::cuda {

// A kernel that is launched with `Kernel::starts_early` calls this before it touches what the previous kernel
// writes, or writes what that one reads.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or ended.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace jaxflash::cuda
