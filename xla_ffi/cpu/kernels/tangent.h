// The tangents of the output and of L, from the forward pass's results: tL = rowsum(P * tS), and
// tO = (P * tS) V + P tV - tL O. The products with an operand that does not move are left out.
#pragma once

#include "cpu/kernels/scores.h"
#include "cpu/kernels/tasks.h"
#include "cpu/kernels/tiles.h"

namespace jaxflash::cpu {
namespace {

inline Stored KeyTangents(const Problem& p) { return {p.t_key, p.head_size, p.head_size}; }
inline Stored ValueTangents(const Problem& p) { return {p.t_value, p.value_size, p.value_size}; }

class TangentWorker {
 public:
  TangentWorker(const ForwardProblem& p, const ModCode& code, int64_t rows)
      : p_(p),
        queries_move_(p.t_query || p.t_scales),
        scores_move_(queries_move_ || p.t_key || p.t_bias || !code.differentiated_arrays.empty()),
        has_score_mod_(code.score_mod),
        queries_(rows, p.head_size),
        t_queries_(rows, p.head_size),
        t_out_(rows, p.value_size),
        t_lse_(rows, kLanes),
        values_(kTileKeys, p.value_size),
        t_values_(kTileKeys, p.value_size),
        probs_(kBlockRows, kTileKeys),
        t_scores_(kBlockRows, kTileKeys),
        key_terms_(kBlockRows, kTileKeys),
        cap_slopes_(kBlockRows, kTileKeys),
        spare_row_(1, std::max(p.head_size, p.value_size)),
        statistics_(rows),
        key_dots_(p, Keys(p)),
        t_key_dots_(p, KeyTangents(p)),
        mods_(p, code) {
    for (const Matrix* block : {&probs_, &t_scores_, &key_terms_}) block->Clear(kBlockRows);
  }

  void Cover(Chunk& chunk) {
    mods_.Classify(chunk);
    ReadRows(chunk);
    const Range tiles = chunk.Tiles();
    Tile tile(p_, chunk, tiles);
    while (!tile.empty()) {
      const Tile next(p_, chunk, {tile.number + 1, tiles.end});
      next.Prefetch(Keys(p_), prefetcher_);
      if (p_.t_key) next.Prefetch(KeyTangents(p_), prefetcher_);
      if (scores_move_) next.Prefetch(Values(p_), prefetcher_);
      if (p_.t_value) next.Prefetch(ValueTangents(p_), prefetcher_);
      prefetcher_.Start();

      key_dots_.Read(tile, prefetcher_);
      if (p_.t_key) t_key_dots_.Read(tile, prefetcher_);
      if (scores_move_) tile.Copy(Values(p_), values_, prefetcher_);
      if (p_.t_value) tile.Copy(ValueTangents(p_), t_values_, prefetcher_);
      for (Range block = tile.first_block; !block.empty(); block = NextBlock(chunk, tile.keys, block.end, kBlockRows))
        AddBlock(chunk, block, tile.keys);
      tile = next;
    }
    for (size_t i = 0; i < chunk.rows.size(); ++i) Write(chunk.rows[i], i);
  }

 private:
  struct RowStatistics {
    float max = 0, lse = kInfinity;  // as for an empty row: all its probabilities are zero
  };

  void ReadRows(const Chunk& chunk) {
    const int64_t rows = chunk.rows.size();
    ReadQueries(p_, chunk, queries_);
    t_queries_.Clear(rows), t_out_.Clear(rows), t_lse_.Clear(rows);
    for (int64_t i = 0; i < rows; ++i) {
      const Row& row = chunk.rows[i];
      const float lse = p_.lse[row.index];
      statistics_[i] = lse == -kInfinity ? RowStatistics{} : RowStatistics{p_.row_max[row.index], lse};
      if (row.keys.empty()) continue;
      if (p_.t_query) ReadRow(p_.t_query, p_.dtype, row.index, p_.head_size, ScaleOf(p_, row), t_queries_[i]);
      if (p_.t_scales) AddRow(p_.query, row, p_.head_size, p_.scale * p_.t_scales[row.head], t_queries_[i]);
    }
  }

  // Adds `factor` times a row of an array that is shaped like the queries.
  void AddRow(const void* array, const Row& row, int64_t size, float factor, float* sums) {
    ReadRow(array, p_.dtype, row.index, size, factor, spare_row_[0]);
    for (int64_t i = 0; i < size; i += kLanes) Store(sums + i, Load(sums + i) + Load(spare_row_[0] + i));
  }

  void AddBlock(const Chunk& chunk, Range block, Range keys) {
    const int64_t rows = block.size();
    key_dots_.Take(queries_.From(block.begin), rows, probs_, prefetcher_);
    if (queries_move_) {
      key_dots_.Take(t_queries_.From(block.begin), rows, t_scores_, prefetcher_);
    } else {
      t_scores_.Clear(rows);
    }
    if (p_.t_key) t_key_dots_.Take(queries_.From(block.begin), rows, key_terms_, prefetcher_);
    if (mods_.any()) {
      ForEachStripe(block, [&](Range stripe, int64_t at) {
        const View cap_slopes = cap_slopes_.From(at);
        ApplyOptionsAndMods(p_, chunk, stripe, keys, probs_.From(at), &cap_slopes, mods_);
        MoveScores(chunk, stripe, keys, at);
        if (has_score_mod_) mods_.Push(t_scores_.From(at));
      });
    } else {
      ApplyOptions(p_, chunk, block, keys, probs_, &cap_slopes_);
      MoveScores(chunk, block, keys, 0);
    }
    Weigh(chunk, block, keys);
    const View sums = t_out_.From(block.begin);
    if (scores_move_) Multiply({sums, t_scores_, values_, rows, p_.value_size, keys.size(), Update::kAdd}, prefetcher_);
    if (p_.t_value) Multiply({sums, probs_, t_values_, rows, p_.value_size, keys.size(), Update::kAdd}, prefetcher_);
  }

  // Takes the tangents of the products through the softcap and the bias. The rows lie in the blocks from `at` on.
  void MoveScores(const Chunk& chunk, Range block, Range keys, int64_t at) {
    for (int64_t row = 0; row < block.size(); ++row) {
      float* t_scores = t_scores_[at + row];
      const float *key_terms = key_terms_[at + row], *slopes = p_.softcap ? cap_slopes_[at + row] : nullptr;
      for (int i = 0; i < kTileKeys; i += kLanes) {
        const Floats sum = Load(t_scores + i) + Load(key_terms + i);
        Store(t_scores + i, slopes ? sum * Load(slopes + i) : sum);
      }
      if (p_.t_bias) AddBias(p_, p_.t_bias, chunk.rows[block.begin + row], keys, t_scores);
    }
  }

  // Turns scores into P and their tangents into P * tS, both after dropout. A hidden pair's tangent may be anything.
  void Weigh(const Chunk& chunk, Range block, Range keys) {
    for (int64_t row = block.begin; row < block.end; ++row) {
      const auto [max, lse] = statistics_[row];
      float *probs = probs_[row - block.begin], *t_scores = t_scores_[row - block.begin];
      Floats sum = {};
#pragma GCC unroll 4
      for (int i = 0; i < kTileKeys; i += kLanes) {
        const Floats prob = Exp((Load(probs + i) - max) - lse), term = prob == 0 ? prob : prob * Load(t_scores + i);
        Store(probs + i, prob), Store(t_scores + i, term);
        sum += term;
      }
      Store(t_lse_[row], Load(t_lse_[row]) + sum);
      if (!p_.dropout_seeds) continue;
      const Dropout dropout(p_, chunk.rows[row], keys);
      for (int i = 0; i < kTileKeys; i += kLanes) {
        const Floats kept = dropout.Apply(Splat(p_.keep_scale), i);
        Store(probs + i, Load(probs + i) * kept), Store(t_scores + i, Load(t_scores + i) * kept);
      }
    }
  }

  void Write(const Row& row, int64_t i) {
    const auto [max, lse] = statistics_[i];
    float t_lse = SumOfLanes(Load(t_lse_[i]));
    if (p_.t_sinks) t_lse += Exp(Splat((p_.sinks[row.head] - max) - lse))[0] * p_.t_sinks[row.head];
    // A row that saw nothing may still have met another row's NaN.
    if (row.keys.empty() || lse == kInfinity) t_out_.From(i).Clear(1);
    AddRow(p_.out, row, p_.value_size, -t_lse, t_out_[i]);
    WriteRow(p_.t_out, p_.dtype, row.index, p_.value_size, 1, t_out_[i]);
    p_.t_lse[row.index] = t_lse;
  }

  const ForwardProblem& p_;
  const bool queries_move_, scores_move_, has_score_mod_;
  Matrix queries_, t_queries_, t_out_, t_lse_;  // a row's tL is spread over the lanes
  Matrix values_, t_values_;
  Matrix probs_, t_scores_, key_terms_, cap_slopes_;  // `key_terms_` is the part of tS that the keys' tangent gives
  Matrix spare_row_;
  std::vector<RowStatistics> statistics_;
  TileDots key_dots_, t_key_dots_;
  Mods mods_;
  Prefetcher prefetcher_;
};

inline void Tangent(const ForwardProblem& p, const ModCode& code, const Threads& threads) {
  const Visibility visibility(p);
  const ForwardTasks tasks(p, visibility, threads.count());
  Lazy<TangentWorker> workers(threads.count());
  threads.ForEach(tasks.size(), [&](int64_t index, int64_t worker) {
    ForwardTask task = tasks[index];
    // Where the forward pass would split a chunk's keys, the first share takes them all.
    if (task.split == 0) workers.Get(worker, p, code, tasks.most_rows()).Cover(task.chunk);
  });
}

}  // namespace
}  // namespace jaxflash::cpu
