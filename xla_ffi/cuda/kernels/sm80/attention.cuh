// The forward pass over one block of query rows, which the forward and the decode kernel share.
#pragma once

#include "common/dropout.cuh"
#include "sm80/key_stream.cuh"

namespace jaxflash::cuda::sm80 {

struct Attention {
  using QueryTile = Tile<kQueries, kHeadWidth>;
  using OutSlice = Slice<kValueSize>;
  static_assert(QueryTile::kBytes + KeyStream<true>::kBytes == kSharedBytes);
  // The choice depends on all of a warp's rows, which batch invariance forbids.
  static constexpr bool kTriesHalves =
      kEightBits && !kSame<KeyElement, i8> && kSame<Part, bf16> && kHoldQueries && kStrips == 1 && !kBatchInvariant;

  float out[kStrips][OutSlice::kWidth / 2] = {};
  Softmax softmax[kStrips];

  // Takes in every `splits`-th tile of keys. The whole block calls this.
  DEVICE void run(const Params& p, const QueryBlock& block, int split = 0, int splits = 1) {
    const QueryTile queries{shared_address(dynamic_shared_memory())};
    KeyStream<true> stream(
        p, block, queries.end(), [&] { block.fetch<kHeadSize>(p, queries, p.query); }, split, splits);
    const QueryLines lines(block.describe(p));
    stream.await_own();
    queries.settle();

    const View<QueryTile> own{queries, block.first_of_warp()};
    const auto load_query = [&](int strip, int k) {
      return kEightBits ? own.left_in_fours()(strip, k) : own.left()(strip, k);
    };
    Operand held[kStrips][ceil_div(kHeadSize, 16)];
    if constexpr (kHoldQueries) {
      __syncthreads();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
        for (int k = 0; k < ceil_div(kHeadSize, 16); ++k) held[strip][k] = load_query(strip, k);
      }
    }
    HalfQueries halves;
    if constexpr (kTriesHalves) halves.convert(held[0]);
    const auto query = [&](int strip, int k) { return kHoldQueries ? held[strip][k] : load_query(strip, k); };

    for (; stream.more(); stream.advance()) {
      float scores[kStrips][kKeys / 2] = {};
      const auto key_scales = stream.scales<true>();
      const auto value_scales = stream.scales<false>();
      const auto keys = stream.take_keys();
      if (kTriesHalves && halves.inverse) {
        if constexpr (kTriesHalves) halves.multiply(scores[0], held[0], keys);
      } else {
        multiply<Over::kHead, kHeadSize>(scores, query, keys_as_factor(keys));
      }
      const auto values = stream.take_values().shifted<OutSlice::kSecondStart / kInElement>(own_slice());
      if constexpr (kEightBits) scale_columns(scores, key_scales.spread());
      const int first = stream.first_key();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) apply_options(p, lines.of_strip[strip], first, scores[strip]);
      lines.hide<kKeys>(p, scores, first, stream.mixed(), block.describe(p));
      Operand weights[kStrips][kKeys / 16];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        weigh(p, strip, lines.of_strip[strip], first, scores[strip], weights[strip]);
      multiply<Over::kTokens, kKeys>(
          out, [&](int strip, int k) { return weights[strip][k]; }, values_as_factor(values, value_scales.spread()));
    }
    if constexpr (kEightBits) {
      const int head = block.batch * p.kv_heads + block.kv_head;
      const float factor = kValueRowScales ? 1 : p.value_head_scales[head] * kWideningFactor<Part, KeyElement>;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) restore_columns(out[strip], factor);
    }
  }

  DEVICE void store(const Params& p, const QueryBlock& block) const {
    block.for_own_rows(p, [&](int strip, int half, QueryRow row) {
      const RowResult result = softmax[strip].finish(p, half, sink_of(p, block.batch, row.head));
      OutSlice::store(block.destination<kValueSize>(p, p.out, row), out[strip], half, result.factor, own_slice());
      if (row.token < p.queries && lane_index() % 4 == 0)
        store_residuals(p, row_index(p, block.batch, row.token, row.head), result);
    });
  }

 private:
  // Turns a strip's dot products into scores.
  DEVICE static void apply_options(const Params& p, const Line<Side::kQuery> (&lines)[2], int first,
                                   float (&scores)[kKeys / 2]) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const auto& line = lines[row_of(i)];
      const Column key(first, i);
      scores[i] = line.score(p, scores[i], key, line.bias(p, key)).value;
    }
  }

  DEVICE void weigh(const Params& p, int strip, const Line<Side::kQuery> (&lines)[2], int first,
                    float (&scores)[kKeys / 2], Operand (&weights)[kKeys / 16]) {
    const auto kept = Kept<kKeys>::of_any_heads(p, lines, first);
    softmax[strip].add(p, scores, out[strip], [&](int i, float low, float high) {
      weights[i / 8].set(i, kept[i] ? low : 0, kept[i + 1] ? high : 0);
    });
  }
};

}  // namespace jaxflash::cuda::sm80
