// The forward pass on Hopper with both products in e4m3. kHeadSize counts pairs of those numbers.
//
// The tensor cores keep only some 14 bits of an fp8 product's sum, which over many keys loses the later ones. So each
// tile's product starts from zero, and is added to the output in float32. That addition rescales the output for free,
// which lets every tile's weights fill e4m3's small range, however far they lie below the row's maximum.
#include "common/dropout.cuh"
#include "sm90/forward_rows.cuh"

namespace jaxflash::cuda {

static_assert(kKeyTile == kFp8Keys && !kBiasStages);

inline constexpr int kScores = kKeyTile / 2;
inline constexpr float kTopExponent = 8, kTopWeight = 256;  // of a tile's largest weight. e4m3 ends at 448
inline constexpr float kLowestPivot = -16;                  // from the row's maximum, so that the sums stay in range
inline constexpr bool kTokenScales = kKeyTokenScales || kValueTokenScales;

// Three consumers have no registers for their lines, so the few tiles that need them find them again.
inline constexpr bool kRefindsLines = kConsumers > 2;
static_assert(!kRefindsLines || (kPlainScores && !kHasMask && !kHasDropout));

DEVICE float or_one(const float* scales, i64 index) { return scales ? scales[index] : 1; }

// What the stored numbers of a thread's two rows are multiplied by.
struct RowScales {
  float units[2];  // of the dot products, with the call's scale if the scores are plain
  int fold;        // whether the warp's can wait for the exponent. A bool would take a register of each thread

  DEVICE explicit RowScales(const QueryWalk<Rows>& walk) {
    const Params& p = walk.p;
    const int batch = walk.work().batch, kv_head = walk.kv_head_index();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int head = walk.row(row).head;
      units[row] = or_one(p.query_head_scales, batch * p.heads + head) * or_one(p.key_head_scales, kv_head) *
                   or_one(p.query_row_scales, row_index(p, batch, walk.lines[row].token, head));
      if constexpr (kPlainScores) units[row] *= p.scale;
    }
    const auto is_ordinary = [](float unit) { return (unit > 0x1p-100f) & (unit < 0x1p100f); };
    fold = kPlainScores ? uniform(__all_sync(kAllLanes, is_ordinary(units[0]) & is_ordinary(units[1]))) : 0;
  }
};

// The largest `measure` of the values in one of the two rows.
template <typename Measure>
DEVICE float row_maximum(const float (&values)[kScores], int row, Measure measure) {
  float even = measure(values[2 * row]), odd = measure(values[2 * row + 1]);
#pragma unroll
  for (int i = 4 + 2 * row; i < kScores; i += 4)
    even = fmaxf(even, measure(values[i])), odd = fmaxf(odd, measure(values[i + 1]));
  return quad_max(fmaxf(even, odd));
}

// Two rows' output so far, and the latest tile's weights on their way into it.
class Totals {
 public:
  float out[kValueWidth / 2] = {};

  DEVICE Totals(QueryWalk<Rows>& walk) : walk_(walk), scales_(walk) {
    if constexpr (kRefindsLines) open() = seen_by_all(walk.lines);
    if constexpr (kTokenScales) walk.shared.folds[warp()] = scales_.fold;
  }

  // Turns the current tile's dot products into weights. The previous ones must have been added.
  DEVICE void weigh(KeyStep step, float (&scores)[kScores]) {
    const Params& p = walk_.p;
    const Fp8Values& tile = walk_.values(walk_.use);
    if constexpr (kTokenScales) walk_.shared.value_ring.await_full(walk_.use);
    if constexpr (kKeyTokenScales) scale_columns(scores, tile.key_scales);
    if (!folds()) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        const auto& line = walk_.lines[row_of(i)];
        const int key = step.first_key + column_of(i);
        scores[i] *= scales_.units[row_of(i)];
        if constexpr (!kPlainScores) scores[i] = whole_score(p, line.score(p, scores[i], key, line.bias(p, key)).value);
      }
    }
    if (!kRefindsLines || uniform(step.first_key < open().begin || step.first_key + kKeyTile > open().end)) {
      if constexpr (kRefindsLines) walk_.find_lines();
      hide<kKeyTile>(p, scores, walk_.lines, step.first_key, step.mixed);
    }
    exponentiate(scores);
    if constexpr (kHasDropout)
      draw_dropout<kKeyTile>(p, walk_.lines, step.first_key,
                             [&](int i, bool kept) { scores[i] = kept ? scores[i] : 0; });
    if constexpr (kValueTokenScales) scale_columns(scores, tile.value_scales), refill_range(scores);
#pragma unroll
    for (int i = 0; i < kScores / 4; ++i) {
      const float* const own = scores + i / 2 * 8 + i % 2 * 2;
      weights_[i] = pack_e4m3(own[0], own[1], own[4], own[5]);
    }
  }

  // Adds the weights times the values, a piece at a time.
  DEVICE void add(const Fp8Values& values, float (&piece)[kPiece / 2]) {
#pragma unroll
    for (int done = 0; done < kValueWidth; done += kPiece) {
      const int first = min(done, kValueWidth - kPiece);
      begin_products(weights_, out);
      multiply_by_transpose(piece, weights_, RowsOf<kPiece, Fp8Values::Transposed>{values.transposed, first});
      commit_products();
      await_products<0>(piece);
#pragma unroll
      for (int i = 0; i < kPiece / 2; ++i) {
        float& total = out[first / 2 + i];
        if (first / 2 + i >= done / 2)
          total = fmaf(total, shrink_[row_of(i)], kValueTokenScales ? piece[i] * gain_[row_of(i)] : piece[i]);
      }
    }
    pin(out);
  }

  DEVICE void finish() {
    const float factor = or_one(walk_.p.value_head_scales, walk_.kv_head_index()) / kTopWeight;
#pragma unroll
    for (float& value : out) value *= factor;
    softmax_.sum[0] /= kTopWeight, softmax_.sum[1] /= kTopWeight;
    RowEnding(walk_, softmax_).store(walk_, out);
  }

 private:
  DEVICE static u32 warp() { return threadIdx.x / 32 - 4; }
  DEVICE Span& open() const { return walk_.shared.open[warp()]; }
  DEVICE int folds() const { return kTokenScales ? uniform(walk_.shared.folds[warp()]) : scales_.fold; }

  DEVICE void exponentiate(float (&scores)[kScores]) {
    float to_base2[2], offsets[2];
    bool is_moderate = true;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float unit = folds() ? scales_.units[row] : 1;
      const float top = __fmul_rn(row_maximum(scores, row, [](float x) { return x; }), unit);
      maxima_[row] = fmaxf(maxima_[row], top);
      const float pivot = fmaxf(top, maxima_[row] + kLowestPivot);
      shrink_[row] = fast_exp(softmax_.pivot[row] - pivot);
      softmax_.pivot[row] = pivot;
      to_base2[row] = unit;
      offsets[row] = __fmaf_rz(pivot, -kLog2E, kTopExponent);  // towards zero, so that it stays finite
      is_moderate &= (fabsf(pivot) <= kModerateScore) | (top == -infinity());
    }
    if (!__all_sync(kAllLanes, is_moderate)) {
#pragma unroll
      for (int i = 0; i < kScores; ++i)
        scores[i] = __fmul_rn(scores[i], to_base2[row_of(i)]) - softmax_.pivot[row_of(i)];
      to_base2[0] = to_base2[1] = 1, offsets[0] = offsets[1] = kTopExponent;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) to_base2[row] *= kLog2E, softmax_.sum[row] *= shrink_[row];
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], to_base2[row_of(i)], offsets[row_of(i)]));
      softmax_.sum[row_of(i)] += scores[i];
    }
  }

  // Brings each row's largest weight back to the top, after the values' scales have moved it.
  DEVICE void refill_range(float (&weights)[kScores]) {
    float factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      gain_[row] = fmaxf(row_maximum(weights, row, [](float x) { return fabsf(x); }) / kTopWeight, 0x1p-120f);
      factors[row] = __fdividef(1, gain_[row]);
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) weights[i] *= factors[row_of(i)];
  }

  QueryWalk<Rows>& walk_;
  const RowScales scales_;
  Softmax softmax_;  // its pivot is the latest tile's, which `out` and the sums are measured from
  float maxima_[2] = {Softmax::kNoPivot, Softmax::kNoPivot};
  float shrink_[2], gain_[2];  // of the output so far, and of the latest tile's product
  u32 weights_[kScores / 4];
};

// Two products share their registers only if they name the same array.
template <int N>
DEVICE auto& shared_if_alike(float (&scores)[kScores], float (&piece)[N]) {
  if constexpr (N == kScores)
    return scores;
  else
    return piece;
}

DEVICE void consume(const Params& p, const QueryMajor& plan, QueryMajorShared<Rows>& shared, int consumer) {
  QueryWalk<Rows> walk{p, plan, shared, consumer};
  const Turns<kTakeTurns> turns{consumer};
  const auto pass_turn = [&](int tile) {
    if (tile > 0) turns.pass();
  };
  turns.start();
  while (walk.next()) {
    Totals totals(walk);
    const auto start_scores = [&](float (&scores)[kScores]) {
      begin_products();
      multiply_by_transpose(scores, walk.rows().query, 0, walk.keys(walk.use));
      commit_products();
    };
    const auto weigh = [&](int tile, float (&scores)[kScores]) {
      const KeyStep step = walk.step(tile);
      await_products<0>(scores);
      shared.key_ring.release(walk.use);
      totals.weigh(step, scores);
    };
#pragma unroll 1
    for (int tile = 0; tile < walk.begin; ++tile) pass_turn(tile), walk.skip();

    if (walk.begin < walk.end) {
      {
        float scores[kScores];
        pass_turn(walk.begin);
        shared.key_ring.await_full(walk.use);
        start_scores(scores);
        weigh(walk.begin, scores);
      }
#pragma unroll 1
      for (int tile = walk.begin + 1; tile < walk.end; ++tile) {
        float scores[kScores], piece[kPiece / 2];
        const u32 previous = walk.use++;
        shared.value_ring.await_full(previous);
        shared.key_ring.await_full(walk.use);
        kRefindsLines ? turns.take_by_branches() : turns.take();
        totals.add(walk.values(previous), shared_if_alike(scores, piece));
        start_scores(scores);
        turns.hand_on();
        shared.value_ring.release(previous);
        weigh(tile, scores);
      }
      shared.value_ring.await_full(walk.use);
      float piece[kPiece / 2];
      totals.add(walk.values(walk.use), piece);
      shared.value_ring.release(walk.use++);
    }
#pragma unroll 1
    for (int tile = walk.end; tile < walk.tiles; ++tile) pass_turn(tile), walk.skip();
    totals.finish();
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void forward(const __grid_constant__ Params p,
                                                                  const __grid_constant__ QueryMajor plan) {
  run_query_major<Rows, consume>(p, plan);
}

// One block for each tile of a KV head.
extern "C" __global__ __launch_bounds__(256) void transpose_values(const __grid_constant__ Params p,
                                                                   const __grid_constant__ QueryMajor plan) {
  const int tiles = ceil_div(p.keys, kFp8Keys), kv_head = blockIdx.x % p.kv_heads;
  const int first_key = blockIdx.x / p.kv_heads % tiles * kFp8Keys, batch = blockIdx.x / p.kv_heads / tiles;
  if (first_key < length<Side::kKey>(p, batch))
    Fp8Values::stored(p, plan, batch, kv_head, first_key)->fill(p, batch, kv_head, first_key);
}

}  // namespace jaxflash::cuda
