// The gradients that flow between one chunk of rows and tiles of keys.
#pragma once

#include "cpu/kernels/scores.h"

namespace jaxflash::cpu {
namespace {

// The gradient of the scale is q . (dscore K), so it needs the same sums as that of the queries.
inline bool NeedsQuerySums(const BackwardProblem& p) { return p.d_query || p.d_scales; }

// A bias that is constant along the keys has a gradient in closed form, which the tiles play no part in.
inline bool NeedsBiasSums(const BackwardProblem& p) { return p.d_bias && p.bias_layout.key_stride; }

// rowsum(dO * O) - dL. The cotangent of a padded row may be NaN, but its output is zero.
inline float Delta(const BackwardProblem& p, int64_t index, const float* d_out) {
  return DotRow(p.out, p.dtype, index, p.value_size, d_out) - (p.d_lse ? p.d_lse[index] : 0);
}

// Where a chunk's gradients are added up: its own rows, and all the keys of its unit.
struct GradientSums {
  View queries, keys, values;
};

class BackwardWorker {
 public:
  BackwardWorker(const BackwardProblem& p, int64_t rows)
      : p_(p),
        needs_d_scores_(NeedsQuerySums(p) || p.d_key || NeedsBiasSums(p)),
        statistics_(rows),
        queries_(rows, p.head_size),
        d_out_(rows, p.value_size),
        keys_(kTileKeys, p.head_size),
        transposed_keys_(RoundUp(p.head_size, kLanes), kTileKeys),
        transposed_values_(RoundUp(p.value_size, kLanes), kTileKeys),
        probs_(kBlockRows, kTileKeys),
        d_scores_(kBlockRows, kTileKeys),
        cap_slopes_(kBlockRows, kTileKeys) {
    probs_.Clear(kBlockRows);
    d_scores_.Clear(kBlockRows);
  }

  // Covers the tiles whose number is `first_tile` modulo `tile_step`.
  void Accumulate(const Chunk& chunk, int64_t first_tile, int64_t tile_step, const GradientSums& sums) {
    const Range tiles = TilesOf(chunk.keys);
    bool rows_are_read = false;
    first_tile += RoundUp(tiles.begin - first_tile, tile_step);
    for (int64_t index = first_tile; index < tiles.end; index += tile_step) {
      const Range keys = KeysOf(index) & chunk.keys;
      Range block = NextBlock(chunk, keys, 0, kBlockRows);
      if (block.empty()) continue;
      if (!std::exchange(rows_are_read, true)) ReadRows(chunk);
      const Tile tile(p_, chunk, keys);
      tile.CopyTransposed(p_.key, p_.head_size, transposed_keys_);
      if (NeedsQuerySums(p_)) tile.Copy(p_.key, p_.head_size, keys_);
      if (needs_d_scores_) tile.CopyTransposed(p_.value, p_.value_size, transposed_values_);
      for (; !block.empty(); block = NextBlock(chunk, keys, block.end, kBlockRows))
        AccumulateBlock(chunk, block, keys, sums);
    }
  }

 private:
  struct RowStatistics {
    float max = 0, lse = kInfinity, delta = 0;  // as for a row that sees nothing: all its probabilities are zero
  };

  void ReadRows(const Chunk& chunk) {
    ReadQueries(p_, chunk, queries_);
    for (size_t i = 0; i < chunk.rows.size(); ++i) {
      const Row& row = chunk.rows[i];
      if (row.keys.empty() || p_.lse[row.index] == -kInfinity) {
        statistics_[i] = {};
        d_out_.From(i).Clear(1);
      } else {
        ReadRow(p_.d_out, p_.dtype, row.index, p_.value_size, 1, d_out_[i]);
        statistics_[i] = {p_.row_max ? p_.row_max[row.index] : 0, p_.lse[row.index], Delta(p_, row.index, d_out_[i])};
      }
    }
  }

  void AccumulateBlock(const Chunk& chunk, Range block, Range keys, const GradientSums& sums) {
    const int64_t rows = block.size(), count = keys.size();
    const View queries = queries_.From(block.begin), d_out = d_out_.From(block.begin);
    Multiply({probs_, queries, transposed_keys_, rows, count, p_.head_size, Update::kSet});
    ApplyOptions(p_, chunk, block, keys, probs_, &cap_slopes_);
    if (needs_d_scores_) Multiply({d_scores_, d_out, transposed_values_, rows, count, p_.value_size, Update::kSet});
    if (p_.dropout_seeds) {
      Differentiate<true>(chunk, block, keys);
    } else {
      Differentiate<false>(chunk, block, keys);
    }
    if (NeedsBiasSums(p_)) AccumulateBias(chunk, block, keys);
    if (p_.softcap) UndoSoftcap(rows);

    if (p_.d_value)
      Multiply({sums.values.From(keys.begin), Transposed(probs_), d_out, count, p_.value_size, rows, Update::kAdd});
    if (p_.d_key)
      Multiply({sums.keys.From(keys.begin), Transposed(d_scores_), queries, count, p_.head_size, rows, Update::kAdd});
    if (NeedsQuerySums(p_))
      Multiply({sums.queries.From(block.begin), d_scores_, keys_, rows, p_.head_size, count, Update::kAdd});
  }

  // Turns scores into probabilities after dropout, and the gradient of those into that of the scores.
  template <bool kDropout>
  void Differentiate(const Chunk& chunk, Range block, Range keys) {
    for (int64_t row = 0; row < block.size(); ++row) {
      const auto [max, lse, delta] = statistics_[block.begin + row];
      float *probs = probs_[row], *d_scores = d_scores_[row];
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

  void UndoSoftcap(int64_t rows) {
    for (int64_t row = 0; row < rows; ++row)
      for (int i = 0; i < kTileKeys; i += kLanes)
        Store(d_scores_[row] + i, Load(d_scores_[row] + i) * Load(cap_slopes_[row] + i));
  }

  const BackwardProblem& p_;
  const bool needs_d_scores_;
  std::vector<RowStatistics> statistics_;
  Matrix queries_, d_out_;
  Matrix keys_, transposed_keys_, transposed_values_;
  Matrix probs_, d_scores_, cap_slopes_;
};

}  // namespace
}  // namespace jaxflash::cpu
