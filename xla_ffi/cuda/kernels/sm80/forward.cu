// The portable forward kernel: one block for each tile of query rows.
#include "sm80/attention.cuh"

namespace jaxflash::cuda::sm80 {

extern "C" __global__ __launch_bounds__(kThreads, 1) void sm80_forward(const __grid_constant__ Params p, Order order) {
  const QueryBlock block = QueryBlock::last_first(p, order);
  Attention attention;
  attention.run(p, block);
  attention.store(p, block);
}

}  // namespace jaxflash::cuda::sm80
