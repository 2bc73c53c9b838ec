// The forward pass on Hopper for windows so narrow that one tile holds all the keys of a block's queries.
//
// Each consumer takes just the kBandKeys of them that its own rows can see, in one softmax pass. The output and the
// scores are never in registers together, which leaves room for three consumers. They start in turn, so that one's
// products run beside another's exponentials.
#include "sm90/forward_rows.cuh"

namespace jaxflash::cuda {

static_assert(kPlainScores && !kHasMask && !kHasDropout);

// ptxas refuses an instruction that needs more registers than a thread has at launch.
inline constexpr int kProductKeys = kConsumers > 2 ? kBandKeys / 2 : kBandKeys;

DEVICE void consume(const Params& p, const QueryMajor& plan, QueryMajorShared<Rows>& shared, int consumer) {
  QueryWalk<Rows> walk{p, plan, shared, consumer};
  const Turns<true> turns{consumer};
  turns.start();
  while (walk.await_rows()) {
    Softmax softmax;
    if (walk.tiles == 0) {
      RowEnding(walk, softmax).store(walk, {});
      continue;
    }
    const int unseen = walk.first_token() + offset_at(p, walk.work().batch) - p.left - walk.first_key;
    const int first_row = uniform(clamp(unseen, 0, kKeyTile - kBandKeys) / 8 * 8);
    float scores[kBandKeys / 2], out[kValueWidth / 2];
    u32 weights[kBandKeys / 4];
    shared.key_ring.await_full(walk.use);
    turns.take();
    begin_products();
#pragma unroll
    for (int first = 0; first < kBandKeys; first += kProductKeys) {
      multiply_by_transpose(reinterpret_cast<float (&)[kProductKeys / 2]>(scores[first / 2]), walk.rows().query, 0,
                            RowsOf<kProductKeys, KeyTile>{walk.keys(walk.use), first_row + first});
    }
    commit_products();
    walk.find_lines();
    await_products<0>(scores);
    shared.key_ring.release(walk.use);

    hide_edges<kBandKeys, kEdgeKeys>(p, scores, walk.lines, walk.first_key + first_row);
    turns.hand_on();
    softmax.add_all(
        p, scores, [&](int row) { return walk.lines[row].reach.span.end == 0; },
        [&](int i, float low, float high) { weights[i / 2] = pack<Element>(low, high); });

    shared.value_ring.await_full(walk.use);
    begin_products(weights);
    multiply(out, weights, RowsOf<kBandKeys, ValueTile>{walk.values(walk.use), first_row});
    commit_products();
    const RowEnding ending(walk, softmax);
    await_products<0>(out);
    shared.value_ring.release(walk.use++);
    ending.store(walk, out);
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void forward(const __grid_constant__ Params p,
                                                                  const __grid_constant__ QueryMajor plan) {
  run_query_major<Rows, consume>(p, plan);
}

}  // namespace jaxflash::cuda
