// The portable forward kernel: one block for each tile of query rows.
#include "sm80/attention.cuh"

namespace jaxflash::cuda::sm80 {

extern "C" __global__ __launch_bounds__(kThreads, 1) void sm80_forward(const __grid_constant__ Params p, Order order) {
  Attention attention;
  attention.run(p, QueryBlock::last_first(p, order));
  attention.store(p, QueryBlock::last_first(p, order));  // found again, which saves registers
}

}  // namespace jaxflash::cuda::sm80
