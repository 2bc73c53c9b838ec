// The passes over rows before and after the backward kernels.
#include "common/row_stats.cuh"
#include "ptx/overlap.cuh"

namespace jaxflash::cuda {

// Writes the row statistics, one block for each kStatsPadding queries of a head. Also clears `floats_per_row` of
// `accumulator`, if there is one, for each of those rows.
extern "C" __global__ __launch_bounds__(256) void prepare_rows(const __grid_constant__ Params p, float* accumulator,
                                                               int floats_per_row) {
  constexpr int kLanesPerRow = 8, kRowsAtOnce = 256 / kLanesPerRow, kRounds = kStatsPadding / kRowsAtOnce;
  constexpr int kVectors = kValueSize * sizeof(Element) / 16;
  await_previous_kernel();
  const int tiles = p.padded_queries / kStatsPadding;
  const int head = blockIdx.x % p.heads, first = blockIdx.x / p.heads % tiles * kStatsPadding;
  const int batch = blockIdx.x / p.heads / tiles;

  // Lane r of a row's eight finishes round r.
  const int own_round = threadIdx.x % kLanesPerRow;
  const int own_query = first + own_round % kRounds * kRowsAtOnce + threadIdx.x / kLanesPerRow;
  const Residuals residuals = Residuals::of(p, batch, own_query, head);

  float dots[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int query = min(first + round * kRowsAtOnce + int(threadIdx.x) / kLanesPerRow, p.queries - 1);
    const i64 row = row_index(p, batch, query, head) * kVectors;
#pragma unroll
    for (int start = 0; start < kVectors; start += kLanesPerRow) {
      const int vector = start + threadIdx.x % kLanesPerRow;
      if (vector < kVectors)
        dots[round] += vector_dot(__ldg(static_cast<const uint4*>(p.out) + row + vector),
                                  __ldg(static_cast<const uint4*>(p.d_out) + row + vector));
    }
  }
  if (accumulator) {
    float4* cleared = reinterpret_cast<float4*>(accumulator + RowStats::index(p, batch, head, first) * floats_per_row);
    for (int i = threadIdx.x; i < kStatsPadding * floats_per_row / 4; i += 256) cleared[i] = {};
  }

  float dot = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const float half = quad_sum(dots[round]), whole = half + __shfl_xor_sync(kAllLanes, half, 4);
    if (round == own_round) dot = whole;
  }
  if (own_round >= kRounds) return;
  RowStats::of(p, batch, own_query, residuals, dot).store(p, RowStats::index(p, batch, head, own_query));
}

// One block for each batch entry and head.
extern "C" __global__ __launch_bounds__(32) void sum_heads(const __grid_constant__ Params p) {
  sum_head_gradients<8>(p, blockIdx.x);
}

}  // namespace jaxflash::cuda
