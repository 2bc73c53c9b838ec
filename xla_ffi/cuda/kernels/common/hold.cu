// Holds multiprocessors, as a collective does, for `jaxflash bench --held`. Each block takes all of one's shared
// memory.
#include "ptx/numbers.cuh"

namespace jaxflash::cuda {

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A block's flag, in the host's memory, is set while it runs. It ends when the host clears that, or time runs out.
extern "C" __global__ __launch_bounds__(1) void hold(volatile int* flags, u64 most_nanoseconds) {
  flags[blockIdx.x] = 1;
  for (const u64 end = nanoseconds() + most_nanoseconds; flags[blockIdx.x] && nanoseconds() < end;) __nanosleep(100000);
  flags[blockIdx.x] = 0;
}

}  // namespace jaxflash::cuda
