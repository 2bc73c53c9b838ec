// The forward pass for sequences that fit in one tile. A block takes one head, or in turn a few that share a plane of
// the bias. Other blocks on the same multiprocessor cover the wait for its loads.
#include "common/dropout.cuh"
#include "common/softmax.cuh"
#include "sm80/short.cuh"

namespace jaxflash::cuda::sm80 {

struct Memory {
  static_assert(2 * HeadTile::kBytes + ValueTile::kBytes == kSharedBytes);

  HeadTile queries{shared_address(dynamic_shared_memory())}, keys{queries.end()};
  ValueTile values{keys.end()};
};

DEVICE void visit_head(const Params& p, const Memory& memory, Sharer own, HeldBias& bias) {
  fetch_head<Side::kQuery, kHeadSize>(p, memory.queries, p.query, own);
  fetch_head<Side::kKey, kHeadSize>(p, memory.keys, p.key, own);
  fetch_head<Side::kKey, kValueSize>(p, memory.values, p.value, own);
  commit_copies();
  const OwnQueries queries(p, own);
  if (!bias.is_loaded) bias.load(p, queries.lines);
  await_copies();
  memory.queries.settle(), memory.keys.settle(), memory.values.settle();
  __syncthreads();

  float scores[1][kTokens / 2] = {}, out[1][round_up(kValueSize, 16) / 2] = {};
  multiply<Over::kHead, kHeadSize>(scores, View<HeadTile>{memory.queries, 16 * warp_index()}.left(),
                                   View<HeadTile>{memory.keys}.right_transposed());
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i)
    scores[0][i] = queries.lines[row_of(i)].score(p, scores[0][i], {0, i}, bias[i]).value;
  queries.hide(scores[0], 0);

  const auto kept = Kept<kTokens>::of_one_head(p, queries.lines, 0);
  Operand weights[kTokens / 16];
  Softmax softmax;
  softmax.add<true>(p, scores[0], out[0], [&](int i, float low, float high) {
    weights[i / 8].set(i, kept[i] ? low : 0, kept[i + 1] ? high : 0);
  });
  multiply<Over::kTokens, kTokens>(out, [&](int, int k) { return weights[k]; }, View<ValueTile>{memory.values}.right());

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RowResult result = softmax.finish(p, half, sink_of(p, own.batch, own.head));
    const bool exists = own_query(half) < p.queries;
    const i64 row = row_index(p, own.batch, own_query(half), own.head);
    store_row<kValueSize>(exists ? static_cast<Element*>(p.out) + row * kValueSize : nullptr, out[0], half,
                          result.factor);
    if (exists && lane_index() % 4 == 0) store_residuals(p, row, result);
  }
}

// `sharers` heads of all batch entries share each of the bias's `planes`. With no bias, a block has one head.
extern "C" __global__ __launch_bounds__(kThreads, kResident) void short_forward(const __grid_constant__ Params p,
                                                                                u32 planes, u32 sharers) {
  const Memory memory;
  HeldBias bias;
  if constexpr (!kHasBias) {
    visit_head(p, memory, {int(blockIdx.x / p.heads), int(blockIdx.x % p.heads)}, bias);
  } else {
#pragma unroll 1
    for (u32 index = blockIdx.x / planes; index < sharers; index += gridDim.x / planes) {
      visit_head(p, memory, sharer_of(p, blockIdx.x % planes, index), bias);
      __syncthreads();
    }
  }
}

}  // namespace jaxflash::cuda::sm80
