// The backward pass: who adds to which gradient when. The order is fixed, so the bits are the same in every run.
//
// A task owns all the gradients of its units where there are enough of them for the threads. Otherwise rows and keys
// are each dealt into P parts, and in round r task p works on rows p and keys p + r modulo P. The tasks of a round
// share neither rows nor keys, so they need no atomics and no private copies of a gradient.
#pragma once

#include "cpu/kernels/gradients.h"

namespace jaxflash::cpu {
namespace {

// Units that add to the same elements of the bias's gradient make a team, and take turns within one task.
inline std::vector<std::vector<int64_t>> FormTeams(const BackwardProblem& p) {
  std::map<int64_t, size_t> team_by_offset;
  std::vector<std::vector<int64_t>> teams;
  for (int64_t unit = 0; unit < Units(p); ++unit) {
    size_t team = unit;
    if (NeedsBiasSums(p)) {
      const int64_t first_head = unit % p.kv_heads * (p.heads / p.kv_heads);
      const int64_t offset = p.bias_layout.BatchOffset(unit / p.kv_heads) + first_head * p.bias_layout.head_stride;
      team = team_by_offset.try_emplace(offset, teams.size()).first->second;
    }
    if (team == teams.size()) teams.emplace_back();
    teams[team].push_back(unit);
  }
  return teams;
}

struct BackwardTasks {
  BackwardTasks(const Problem& p, int64_t teams, int64_t threads) {
    constexpr double kEnoughUse = 0.85;
    const int64_t rows = RowsPerUnit(p);
    const int64_t most_parts = std::min({threads, rows / kFewestRows, CeilDiv(p.keys, kTileKeys)});
    double best_use = 0;
    for (int64_t candidate = 1; candidate <= most_parts && best_use < kEnoughUse; ++candidate) {
      const double use = double(teams * candidate) / RoundUp(teams * candidate, threads);
      if (use > best_use) best_use = use, parts = candidate;
    }
    chunks = CeilDiv(rows, ChunkCapacity(2 * p.head_size + p.value_size));
    if (parts > 1) chunks = RoundUp(chunks, 2 * parts);
    chunk_rows = RoundUp(CeilDiv(rows, chunks), kProductRows);
    chunks = CeilDiv(rows, chunk_rows);
  }

  // Chunks are dealt back and forth, which evens out causal work.
  int64_t PartOf(int64_t chunk) const { return chunk / parts % 2 ? parts - 1 - chunk % parts : chunk % parts; }

  int64_t parts = 1, chunks, chunk_rows;
};

// A unit's gradients in float32, until they are complete.
struct UnitSums {
  UnitSums(const BackwardProblem& p, int64_t rows)
      : queries(NeedsQuerySums(p) ? rows : 0, p.head_size),
        keys(p.d_key ? p.keys : 0, p.head_size),
        values(p.d_value ? p.keys : 0, p.value_size) {}

  Matrix queries, keys, values;
};

class BackwardPass {
 public:
  BackwardPass(const BackwardProblem& p, const ModCode& code, const Threads& threads)
      : p_(p),
        code_(code),
        threads_(threads),
        visibility_(p),
        teams_(FormTeams(p)),
        division_(p, teams_.size(), threads.count()),
        workers_(threads.count()),
        sums_(division_.parts == 1 ? threads.count() : Units(p)),
        captured_copies_(CapturedSums::Copies(p, threads.count())),
        captured_sums_(captured_copies_),
        row_terms_(p.d_sinks || p.d_scales || (p.d_bias && !NeedsBiasSums(p)) ? Units(p) * RowsPerUnit(p) : 0) {}

  void Run() {
    if (p_.d_bias) ClearBias();
    const int64_t parts = division_.parts;
    if (parts > 1)
      for (int64_t unit = 0; unit < Units(p_); ++unit) sums_.Get(unit, p_, RowsPerUnit(p_));
    for (int64_t round = 0; round < parts; ++round) {
      // Each copy of the captured arrays' gradients takes its tasks in a fixed order.
      const int64_t tasks = teams_.size() * parts, shares = captured_copies_ ? captured_copies_ : tasks;
      threads_.ForEach(shares, [&](int64_t share, int64_t worker) {
        CapturedSums* captured = captured_copies_ ? &captured_sums_.Get(share, p_) : nullptr;
        for (int64_t task = share; task < tasks; task += shares)
          for (int64_t unit : teams_[task / parts]) RunPart(unit, task % parts, round, worker, captured);
      });
    }
    for (int64_t copy = 1; copy < captured_copies_; ++copy) captured_sums_[0].Absorb(captured_sums_[copy]);
    if (captured_copies_) captured_sums_[0].Write();
    if (!row_terms_.empty()) SumRowTerms();
  }

 private:
  void ClearBias() const {
    constexpr int64_t kFloatsPerTask = 1 << 18;
    const Range all{0, p_.bias_layout.elements};
    const int64_t tasks = CeilDiv(all.size(), kFloatsPerTask);
    threads_.ForEach(tasks, [&](int64_t task, int64_t) {
      const Range share = Share(all, task, tasks);
      std::fill_n(static_cast<float*>(p_.d_bias) + share.begin, share.size(), 0.0f);
    });
  }

  void RunPart(int64_t unit, int64_t row_part, int64_t round, int64_t worker, CapturedSums* captured) {
    const int64_t parts = division_.parts, key_part = (row_part + round) % parts;
    const bool is_first = round == 0, is_last = round == parts - 1;
    const bool needs_tiles = p_.d_value || NeedsScoreGradients(p_, code_);
    const UnitSums& sums = parts == 1 ? sums_.Get(worker, p_, division_.chunk_rows) : sums_[unit];
    if (is_first) ClearKeys(key_part, sums);
    for (int64_t index = 0; index < division_.chunks; ++index) {
      if (division_.PartOf(index) != row_part) continue;
      const Range rows =
          Range{index * division_.chunk_rows, (index + 1) * division_.chunk_rows} & Range{0, RowsPerUnit(p_)};
      Chunk chunk = visibility_.Describe(unit, rows);
      const View queries = sums.queries.From(parts > 1 && NeedsQuerySums(p_) ? rows.begin : 0);
      if (is_first && NeedsQuerySums(p_)) queries.Clear(rows.size());
      if (needs_tiles)
        workers_.Get(worker, p_, code_, division_.chunk_rows)
            .Accumulate(chunk, key_part, parts, {queries, sums.keys, sums.values, captured, row_terms_.data()});
      if (is_last) WriteRows(chunk, queries);
    }
    if (is_last) WriteKeys(unit, key_part, sums);
  }

  void ClearKeys(int64_t part, const UnitSums& sums) const {
    for (int64_t tile = part; tile * kTileKeys < p_.keys; tile += division_.parts) {
      const Range keys = KeysOf(tile) & Range{0, p_.keys};
      if (p_.d_key) sums.keys.From(keys.begin).Clear(keys.size());
      if (p_.d_value) sums.values.From(keys.begin).Clear(keys.size());
    }
  }

  void WriteKeys(int64_t unit, int64_t part, const UnitSums& sums) const {
    for (int64_t tile = part; tile * kTileKeys < p_.keys; tile += division_.parts) {
      const Range keys = KeysOf(tile) & Range{0, p_.keys};
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        const int64_t index = (unit / p_.kv_heads * p_.keys + key) * p_.kv_heads + unit % p_.kv_heads;
        if (p_.d_key) WriteRow(p_.d_key, p_.dtype, index, p_.head_size, 1, sums.keys[key]);
        if (p_.d_value) WriteRow(p_.d_value, p_.dtype, index, p_.value_size, 1, sums.values[key]);
      }
    }
  }

  void WriteRows(const Chunk& chunk, View query_sums) {
    const Matrix d_out(1, p_.value_size);
    for (size_t i = 0; i < chunk.rows.size(); ++i) {
      const Row& row = chunk.rows[i];
      if (p_.d_query) LookAhead(p_, chunk, i, p_.d_query, p_.head_size);
      // A row that sees nothing may still have met another row's NaN.
      if (row.keys.empty() && NeedsQuerySums(p_)) query_sums.From(i).Clear(1);
      if (p_.d_query) WriteRow(p_.d_query, p_.dtype, row.index, p_.head_size, ScaleOf(p_, row), query_sums[i]);
      if (row_terms_.empty()) continue;

      RowTerms& terms = row_terms_[row.index];
      if (p_.d_scales) terms.scale = p_.scale * DotRow(p_.query, p_.dtype, row.index, p_.head_size, query_sums[i]);
      const float lse = p_.lse[row.index];
      if (lse == -kInfinity) continue;
      if (p_.sinks) {
        ReadRow(p_.d_out, p_.dtype, row.index, p_.value_size, 1, d_out[0]);
        const float sink = p_.sinks[row.head] - p_.row_max[row.index];
        terms.sink = -std::exp(sink - lse) * Delta(p_, row.index, d_out[0]);
      }
      // Adding a constant to all of a row's scores and to its sink adds the same to L, and changes nothing else.
      if (!row.keys.empty() && !code_.score_mod) terms.bias = (p_.d_lse ? p_.d_lse[row.index] : 0) - terms.sink;
    }
  }

  void SumRowTerms() const {
    const Broadcast& layout = p_.bias_layout;
    float* d_bias = NeedsBiasSums(p_) ? nullptr : static_cast<float*>(p_.d_bias);
    for (int64_t batch = 0; batch < p_.batch; ++batch) {
      for (int64_t head = 0; head < p_.heads; ++head) {
        const int64_t bias_offset = layout.BatchOffset(batch) + head * layout.head_stride;
        double sink = 0, scale = 0, bias = 0;
        for (int64_t query = 0; query < p_.queries; ++query) {
          const RowTerms& terms = row_terms_[(batch * p_.queries + query) * p_.heads + head];
          sink += terms.sink;
          scale += terms.scale;
          bias += terms.bias;
          if (d_bias && layout.query_stride) d_bias[bias_offset + query * layout.query_stride] += terms.bias;
        }
        if (d_bias && !layout.query_stride) d_bias[bias_offset] += bias;
        if (p_.d_sinks) p_.d_sinks[batch * p_.heads + head] = sink;
        if (p_.d_scales) p_.d_scales[batch * p_.heads + head] = scale;
      }
    }
  }

  const BackwardProblem& p_;
  const ModCode& code_;
  const Threads& threads_;
  const Visibility visibility_;
  const std::vector<std::vector<int64_t>> teams_;
  const BackwardTasks division_;
  Lazy<BackwardWorker> workers_;
  Lazy<UnitSums> sums_;  // one for each worker, or for each unit if units are shared
  const int64_t captured_copies_;
  Lazy<CapturedSums> captured_sums_;
  std::vector<RowTerms> row_terms_;
};

inline void Backward(const BackwardProblem& p, const ModCode& code, const Threads& threads) {
  BackwardPass(p, code, threads).Run();
}

}  // namespace
}  // namespace jaxflash::cpu
