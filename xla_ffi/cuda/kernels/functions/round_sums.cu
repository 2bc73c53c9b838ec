// Rounds the exact sums of a captured array's gradient, which so far holds only what was not finite.
#include "functions/exact_sums.cuh"

namespace jaxflash::cuda {

extern "C" __global__ __launch_bounds__(kRoundedAtOnce) void round_sums(float* gradient, const i64* sums, i64 count) {
  const i64 place = i64(blockIdx.x) * kRoundedAtOnce + threadIdx.x;
  if (place < count) gradient[place] += rounded_sum(sums + kLimbs * place);
}

}  // namespace jaxflash::cuda
