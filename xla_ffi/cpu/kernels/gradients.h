// The gradients that flow between one chunk of rows and tiles of keys.
#pragma once

#include "cpu/kernels/scores.h"
#include "cpu/kernels/tiles.h"

namespace jaxflash::cpu {
namespace {

// The gradient of the scale is q . (dscore K), so it needs the same sums as that of the queries.
inline bool NeedsQuerySums(const BackwardProblem& p) { return p.d_query || p.d_scales; }

// A bias that is constant along the keys has a gradient for each row: in closed form, unless `score_mod` follows it.
inline bool NeedsBiasSums(const BackwardProblem& p) { return p.d_bias && p.bias_layout.key_stride; }

inline bool NeedsScoreGradients(const BackwardProblem& p, const ModCode& code) {
  return NeedsQuerySums(p) || p.d_key ||
         (code.score_mod ? p.d_bias || !code.differentiated_arrays.empty() : NeedsBiasSums(p));
}

// rowsum(dO * O) - dL. The cotangent of a padded row may be NaN, but its output is zero.
inline float Delta(const BackwardProblem& p, int64_t index, const float* d_out) {
  return DotRow(p.out, p.dtype, index, p.value_size, d_out) - (p.d_lse ? p.d_lse[index] : 0);
}

// What each row adds to the small gradients.
struct RowTerms {
  float sink, scale, bias;
};

// Where a chunk's gradients are added up: its own rows, and all the keys of its unit.
struct GradientSums {
  View queries, keys, values;
  CapturedSums* captured;
  RowTerms* rows;  // by `Row::index`
};

class BackwardWorker {
 public:
  BackwardWorker(const BackwardProblem& p, const ModCode& code, int64_t rows)
      : p_(p),
        has_score_mod_(code.score_mod),
        needs_d_scores_(NeedsScoreGradients(p, code)),
        statistics_(rows),
        queries_(rows, p.head_size),
        d_out_(rows, p.value_size),
        keys_(kTileKeys, p.head_size),
        probs_(kBlockRows, kTileKeys),
        d_scores_(kBlockRows, kTileKeys),
        cap_slopes_(kBlockRows, kTileKeys),
        key_dots_(p, Keys(p)),
        value_dots_(p, Values(p)),
        mods_(p, code) {
    probs_.Clear(kBlockRows);
    d_scores_.Clear(kBlockRows);
  }

  // Covers the tiles whose number is `first_tile` modulo `tile_step`.
  void Accumulate(Chunk& chunk, int64_t first_tile, int64_t tile_step, const GradientSums& sums) {
    mods_.Classify(chunk);
    const Range tiles = chunk.Tiles();
    Tile tile(p_, chunk, {first_tile + RoundUp(tiles.begin - first_tile, tile_step), tiles.end}, tile_step);
    if (!tile.empty()) ReadRows(chunk);
    while (!tile.empty()) {
      const Tile next(p_, chunk, {tile.number + tile_step, tiles.end}, tile_step);
      PrefetchTile(next, sums);

      key_dots_.Read(tile, prefetcher_);
      if (NeedsQuerySums(p_)) tile.Copy(Keys(p_), keys_, prefetcher_);
      if (needs_d_scores_) value_dots_.Read(tile, prefetcher_);
      for (Range block = tile.first_block; !block.empty(); block = NextBlock(chunk, tile.keys, block.end, kBlockRows))
        AccumulateBlock(chunk, block, tile.keys, sums);
      tile = next;
    }
  }

 private:
  struct RowStatistics {
    float max = 0, lse = kInfinity, delta = 0;  // as for a row that sees nothing: all its probabilities are zero
  };

  void PrefetchTile(const Tile& tile, const GradientSums& sums) {
    tile.Prefetch(Keys(p_), prefetcher_);
    if (needs_d_scores_) tile.Prefetch(Values(p_), prefetcher_);
    for (int64_t key = tile.keys.begin; key < tile.keys.end && !tile.empty(); ++key) {
      if (p_.d_key) prefetcher_.Add(sums.keys[key], p_.head_size * sizeof(float));
      if (p_.d_value) prefetcher_.Add(sums.values[key], p_.value_size * sizeof(float));
    }
    prefetcher_.Start();
  }

  void ReadRows(const Chunk& chunk) {
    ReadQueries(p_, chunk, queries_);
    for (size_t i = 0; i < chunk.rows.size(); ++i) {
      const Row& row = chunk.rows[i];
      LookAhead(p_, chunk, i, p_.out, p_.value_size);
      LookAhead(p_, chunk, i, p_.d_out, p_.value_size);
      if (row.keys.empty() || p_.lse[row.index] == -kInfinity) {
        statistics_[i] = {};
        d_out_.From(i).Clear(1);
      } else {
        ReadRow(p_.d_out, p_.dtype, row.index, p_.value_size, 1, d_out_[i]);
        statistics_[i] = {p_.row_max[row.index], p_.lse[row.index], Delta(p_, row.index, d_out_[i])};
      }
    }
  }

  void AccumulateBlock(const Chunk& chunk, Range block, Range keys, const GradientSums& sums) {
    const int64_t rows = block.size(), count = keys.size();
    const View queries = queries_.From(block.begin), d_out = d_out_.From(block.begin);
    key_dots_.Take(queries, rows, probs_, prefetcher_);
    if (!mods_.any()) ApplyOptions(p_, chunk, block, keys, probs_, &cap_slopes_);
    if (needs_d_scores_) value_dots_.Take(d_out, rows, d_scores_, prefetcher_);
    if (mods_.any()) {
      ForEachStripe(block, [&](Range stripe, int64_t at) {
        const View cap_slopes = cap_slopes_.From(at);
        ApplyOptionsAndMods(p_, chunk, stripe, keys, probs_.From(at), &cap_slopes, mods_);
        Differentiate(chunk, stripe, keys, at);
        if (has_score_mod_ && needs_d_scores_) mods_.Chain(keys, d_scores_.From(at), sums.captured);
      });
    } else {
      Differentiate(chunk, block, keys, 0);
    }
    if (NeedsBiasSums(p_)) {
      AccumulateBias(chunk, block, keys);
    } else if (p_.d_bias && has_score_mod_) {
      AccumulateRowBias(chunk, block, sums.rows);
    }
    if (p_.softcap) UndoSoftcap(rows);

    if (p_.d_value)
      Multiply({sums.values.From(keys.begin), Transposed(probs_), d_out, count, p_.value_size, rows, Update::kAdd},
               prefetcher_);
    if (p_.d_key)
      Multiply({sums.keys.From(keys.begin), Transposed(d_scores_), queries, count, p_.head_size, rows, Update::kAdd},
               prefetcher_);
    if (NeedsQuerySums(p_))
      Multiply({sums.queries.From(block.begin), d_scores_, keys_, rows, p_.head_size, count, Update::kAdd},
               prefetcher_);
  }

  // Turns scores into probabilities after dropout, and the gradient of those into that of the scores.
  // The rows lie in the working matrices from `at` on.
  void Differentiate(const Chunk& chunk, Range block, Range keys, int64_t at) {
    if (p_.dropout_seeds) return DifferentiateRows<true>(chunk, block, keys, at);
    DifferentiateRows<false>(chunk, block, keys, at);
  }

  template <bool kDropout>
  void DifferentiateRows(const Chunk& chunk, Range block, Range keys, int64_t at) {
    for (int64_t row = 0; row < block.size(); ++row) {
      const auto [max, lse, delta] = statistics_[block.begin + row];
      float *probs = probs_[at + row], *d_scores = d_scores_[at + row];
#pragma GCC unroll 4
      for (int i = 0; i < kTileKeys; i += kLanes) {
        const Floats prob = Exp((Load(probs + i) - max) - lse);
        Floats kept = Splat(1);
        if constexpr (kDropout) kept = Dropout(p_, chunk.rows[block.begin + row], keys).Apply(Splat(p_.keep_scale), i);
        Store(probs + i, prob * kept);
        Store(d_scores + i, prob * (Load(d_scores + i) * kept - delta));
      }
    }
  }

  void AccumulateBias(const Chunk& chunk, Range block, Range keys) {
    for (int64_t row = 0; row < block.size(); ++row) {
      float* d_bias = static_cast<float*>(p_.d_bias) + chunk.rows[block.begin + row].bias_offset + keys.begin;
      for (int i = 0; i < keys.size(); i += kLanes)
        Write(d_bias + i, Read(d_bias + i, keys.size() - i) + Load(d_scores_[row] + i), keys.size() - i);
    }
  }

  // `Mods::Chain` has cleared the lanes past a short tile.
  void AccumulateRowBias(const Chunk& chunk, Range block, RowTerms* terms) {
    for (int64_t row = 0; row < block.size(); ++row) {
      Floats sum = {};
      for (int i = 0; i < kTileKeys; i += kLanes) sum += Load(d_scores_[row] + i);
      terms[chunk.rows[block.begin + row].index].bias += SumOfLanes(sum);
    }
  }

  void UndoSoftcap(int64_t rows) {
    for (int64_t row = 0; row < rows; ++row)
      for (int i = 0; i < kTileKeys; i += kLanes)
        Store(d_scores_[row] + i, Load(d_scores_[row] + i) * Load(cap_slopes_[row] + i));
  }

  const BackwardProblem& p_;
  const bool has_score_mod_, needs_d_scores_;
  std::vector<RowStatistics> statistics_;
  Matrix queries_, d_out_, keys_;
  Matrix probs_, d_scores_, cap_slopes_;
  TileDots key_dots_, value_dots_;
  Mods mods_;
  Prefetcher prefetcher_;
};

}  // namespace
}  // namespace jaxflash::cpu
