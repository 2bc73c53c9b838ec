// The forward pass on Hopper.
//
// A consumer alternates between two phases: the products for the next scores and the previous weights, and softmax.
// While one consumer is in its products, the others are in softmax.
#include "common/dropout.cuh"
#include "sm90/shortcuts.cuh"
#include "sm90/widening.cuh"

namespace jaxflash::cuda {

// Turns dot products into the values of their scores.
DEVICE void apply_options(QueryWalk<Rows>& walk, KeyStep step, const StoredScales<Rows>& stored,
                          float (&scores)[kKeyTile / 2]) {
  stored.apply_to_dots(scores);
  const auto apply = [&](int i, float bias) {
    // A thread's second row is then eight tokens after its first, and shares all that it computes or looks up.
    const int shifts = kAlongDiagonals ? row_of(i) : 0;
    const Column column = Column(step.first_key, i).back(8 * shifts);
    scores[i] = walk.lines[row_of(i) - shifts].score(walk.p, scores[i], column, bias).value;
  };
  if constexpr (!kPlainScores) {
    walk.with_bias(step.first_key, [&](int i, float low, float high) { apply(i, low), apply(i + 1, high); });
  }
}

// Whether the product for the scores goes first, so that the options are applied while the other runs.
inline constexpr bool kScoresFirst = kFactoredScores && !kPlainScores;

// Beside a long softmax, products start slowly. Ending a turn after its first lets the next consumer fill the gaps.
inline constexpr bool kHandsOnEarly = kShortcut && kHasSoftcap;

template <bool kFirst>
DEVICE void weigh(QueryWalk<Rows>& walk, KeyStep step, const StoredScales<Rows>& stored, float (&scores)[kKeyTile / 2],
                  Softmax& softmax, u32 (&weights)[kKeyTile / 4], float (&out)[kValueWidth / 2]) {
  const Params& p = walk.p;
  if constexpr (kFirst || !kScoresFirst) apply_options(walk, step, stored, scores);
  hide<kKeyTile>(p, scores, walk.lines, step.first_key, step.mixed);
  softmax.add<kFirst>(p, scores, out, [&](int i, float low, float high) { weights[i / 2] = pack<Element>(low, high); });
  if constexpr (kHasDropout) {
    draw_dropout<kKeyTile>(p, walk.lines, step.first_key, [&](int i, bool is_kept) {
      if (!is_kept) weights[i / 2] &= i % 2 ? 0x0000FFFF : 0xFFFF0000;
    });
  }
}

// Beside a widening warpgroup, threads start with 128 registers, and no one instruction may name more.
template <int kWidth = kValueWidth>
DEVICE void add_values(float (&out)[kValueWidth / 2], const u32 (&weights)[kKeyTile / 4], const ValueTile& values) {
  if constexpr (kEightBits && kWidth > 128) {
    const auto* const first = reinterpret_cast<const Tile<kKeyTile, 128>*>(&values);
    multiply_add(reinterpret_cast<float (&)[64]>(out), weights, *first);
    multiply_add(reinterpret_cast<float (&)[kWidth / 2 - 64]>(out[64]), weights,
                 *reinterpret_cast<const Tile<kKeyTile, kWidth - 128>*>(first + 1));
  } else {
    multiply_add(out, weights, values);
  }
}

DEVICE void consume(const Params& p, const QueryMajor& plan, QueryMajorShared<Rows>& shared, int consumer) {
  QueryWalk<Rows> walk{p, plan, shared, consumer};
  const Turns<kTakeTurns> turns{consumer};
  // Every tile but a walk's first has a turn, whether or not this consumer needs it.
  const auto pass_turn = [&](int tile) {
    if (tile > 0) turns.pass();
  };
  turns.start();
  while (walk.next()) {
    float out[kValueWidth / 2] = {};
    Softmax softmax;
    const StoredScales stored(walk);
    for (int row = 0; !kScoresHaveUnit && row < 2; ++row)  // so that an empty row lets its warp fold the pivot
      if (walk.lines[row].reach.span.end == 0) softmax.pivot[row] = 0;
#pragma unroll 1
    for (int tile = 0; tile < walk.begin; ++tile) pass_turn(tile), walk.skip();

    if (walk.begin < walk.end) {
      const QueryTile& query = walk.rows().query;
      u32 weights[kKeyTile / 4];
      {
        float scores[kKeyTile / 2];
        pass_turn(walk.begin);
        shared.key_ring.await_full(walk.use);
        const KeyStep step = walk.step(walk.begin);
        begin_products();
        multiply_by_transpose(scores, query, 0, walk.keys(walk.use));
        commit_products();
        await_products<0>(scores);
        shared.key_ring.release(walk.use);
        weigh<true>(walk, step, stored, scores, softmax, weights, out);
      }
#pragma unroll 1
      for (int tile = walk.begin + 1; tile < walk.end; ++tile) {
        float scores[kKeyTile / 2];
        const u32 previous = walk.use++;
        shared.value_ring.await_full(previous);
        shared.key_ring.await_full(walk.use);
        const KeyStep step = walk.step(tile);
        const bool is_short = has_shortcut(walk, step, softmax);
        turns.take();
        begin_products(weights, out);
        const auto start_scores = [&] {
          multiply_by_transpose(scores, query, 0, walk.keys(walk.use));
          commit_products();
        };
        if constexpr (kScoresFirst) start_scores();
        if constexpr (kHandsOnEarly) turns.hand_on();
        add_values(out, weights, walk.values(previous));
        commit_products();
        if constexpr (!kScoresFirst) start_scores();
        if constexpr (!kHandsOnEarly) turns.hand_on();
        if constexpr (kScoresFirst) {
          await_products<1>(scores);
          shared.key_ring.release(walk.use);
          if (!is_short) apply_options(walk, step, stored, scores);
          pin(scores);
          await_products<0>(out);
          shared.value_ring.release(previous);
          if (is_short && try_shortcut(walk, step, scores, softmax, weights)) continue;
          if (is_short) apply_options(walk, step, stored, scores);
        } else {
          await_products<1>();
          walk.release_bias(previous);
          shared.value_ring.release(previous);
          await_products<0>(scores, out);
          shared.key_ring.release(walk.use);
        }
        weigh<false>(walk, step, stored, scores, softmax, weights, out);
      }
      shared.value_ring.await_full(walk.use);
      begin_products(weights, out);
      add_values(out, weights, walk.values(walk.use));
      commit_products();
      await_products<0>(out);
      walk.release_bias(walk.use);
      shared.value_ring.release(walk.use++);
    }
#pragma unroll 1
    for (int tile = walk.end; tile < walk.tiles; ++tile) pass_turn(tile), walk.skip();

    stored.apply_to_output(out);
    kTasks ? store_task(walk, softmax, out) : RowEnding(walk, softmax).store(walk, out);
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void forward(const __grid_constant__ Params p,
                                                                  const __grid_constant__ QueryMajor plan) {
  run_query_major<Rows, consume, widen_tiles<Rows>>(p, plan);
}

}  // namespace jaxflash::cuda
