// The forward pass: an online softmax over tiles of keys.
#pragma once

#include "cpu/kernels/scores.h"
#include "cpu/kernels/tasks.h"
#include "cpu/kernels/tiles.h"

namespace jaxflash::cpu {
namespace {

// A chunk's attention over the keys so far, not yet normalised. Each row's weights are exp(score - shift).
struct PartialRows {
  PartialRows(const ForwardProblem& p, int64_t rows)
      : out(rows, p.value_size), sums(rows, kLanes), shifts(rows), largest(p.max_logit ? rows * kLanes : 0) {}

  void Reset(int64_t rows) {
    out.Clear(rows);
    sums.Clear(rows);
    std::fill_n(shifts.begin(), rows, kLowest);  // finite, so that a hidden score minus it is no NaN
    std::fill(largest.begin(), largest.end(), -kInfinity);
  }

  void RaiseShift(int64_t row, float shift) {
    const Floats factor = Exp(Splat(shifts[row] - shift));
    shifts[row] = shift;
    Store(sums[row], factor * Load(sums[row]));
    for (int64_t i = 0; i < out.stride; i += kLanes) Store(out[row] + i, factor * Load(out[row] + i));
  }

  void RaiseLargest(int64_t row, Floats scores) {
    Store(&largest[row * kLanes], Max(Load(&largest[row * kLanes]), scores));
  }

  // Takes in the same rows' attention over other keys.
  void Absorb(PartialRows& other, int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      const float shift = std::max(shifts[row], other.shifts[row]);
      RaiseShift(row, shift);
      other.RaiseShift(row, shift);
      if (!largest.empty()) RaiseLargest(row, Load(&other.largest[row * kLanes]));
      Store(sums[row], Load(sums[row]) + Load(other.sums[row]));
      for (int64_t i = 0; i < out.stride; i += kLanes)
        Store(out[row] + i, Load(out[row] + i) + Load(other.out[row] + i));
    }
  }

  Matrix out, sums;  // a row's sum is spread over the lanes
  std::vector<float> shifts;
  std::vector<float> largest;  // with `max_logit`: each lane's largest score, which a shift only comes near
};

class ForwardWorker {
 public:
  ForwardWorker(const ForwardProblem& p, const ModCode& code, int64_t rows)
      : p_(p),
        queries_(rows, p.head_size),
        values_(kTileKeys, p.value_size),
        scores_(kBlockRows, kTileKeys),
        key_dots_(p, Keys(p)),
        mods_(p, code) {
    scores_.Clear(kBlockRows);
  }

  // Covers one of `splits` shares of the chunk's tiles.
  void Attend(Chunk& chunk, int64_t split, int64_t splits, PartialRows& partial) {
    mods_.Classify(chunk);
    const Range tiles = Share(chunk.Tiles(), split, splits);
    partial.Reset(chunk.rows.size());
    Tile tile(p_, chunk, tiles);
    if (!tile.empty()) ReadQueries(p_, chunk, queries_);
    while (!tile.empty()) {
      const Tile next(p_, chunk, {tile.number + 1, tiles.end});
      next.Prefetch(Keys(p_), prefetcher_);
      next.Prefetch(Values(p_), prefetcher_);
      prefetcher_.Start();

      key_dots_.Read(tile, prefetcher_);
      tile.Copy(Values(p_), values_, prefetcher_);
      for (Range block = tile.first_block; !block.empty(); block = NextBlock(chunk, tile.keys, block.end, kBlockRows))
        AttendBlock(chunk, block, tile.keys, partial);
      tile = next;
    }
  }

 private:
  // A shift follows the row's maximum only when it falls this far behind. That is rare, so most tiles need neither a
  // reduction across lanes nor a rescaling of the output.
  static constexpr float kShiftSlack = 3;

  void AttendBlock(const Chunk& chunk, Range block, Range keys, PartialRows& partial) {
    key_dots_.Take(queries_.From(block.begin), block.size(), scores_, prefetcher_);
    if (mods_.any()) {
      ForEachStripe(block, [&](Range stripe, int64_t at) {
        ApplyOptionsAndMods(p_, chunk, stripe, keys, scores_.From(at), nullptr, mods_);
      });
    } else {
      ApplyOptions(p_, chunk, block, keys, scores_, nullptr);
    }
    Exponentiate(block, partial);
    if (p_.dropout_seeds) Drop(chunk, block, keys);
    Multiply({partial.out.From(block.begin), scores_, values_, block.size(), p_.value_size, keys.size(), Update::kAdd},
             prefetcher_);
  }

  void Exponentiate(Range block, PartialRows& partial) {
    for (int64_t row = block.begin; row < block.end; ++row) {
      float* scores = scores_[row - block.begin];
      Floats largest = Load(scores);
#pragma GCC unroll 16
      for (int i = kLanes; i < kTileKeys; i += kLanes) largest = Max(largest, Load(scores + i));
      if (p_.max_logit) partial.RaiseLargest(row, largest);
      if (AnyAbove(largest - partial.shifts[row], kShiftSlack)) [[unlikely]]
        partial.RaiseShift(row, MaxOfLanes(largest));

      const float shift = partial.shifts[row];
      Floats sum = Load(partial.sums[row]);
#pragma GCC unroll 16
      for (int i = 0; i < kTileKeys; i += kLanes) {
        const Floats weights = Exp(Load(scores + i) - shift);
        Store(scores + i, weights);
        sum += weights;
      }
      Store(partial.sums[row], sum);
    }
  }

  void Drop(const Chunk& chunk, Range block, Range keys) {
    for (int64_t row = 0; row < block.size(); ++row) {
      const Dropout dropout(p_, chunk.rows[block.begin + row], keys);
      for (int i = 0; i < kTileKeys; i += kLanes) Store(scores_[row] + i, dropout.Apply(Load(scores_[row] + i), i));
    }
  }

  const ForwardProblem& p_;
  Matrix queries_, values_, scores_;
  TileDots key_dots_;
  Mods mods_;
  Prefetcher prefetcher_;
};

// Adds the sinks, normalises, and writes the results.
inline void WriteOutputs(const ForwardProblem& p, const Chunk& chunk, PartialRows& partial) {
  for (size_t i = 0; i < chunk.rows.size(); ++i) {
    const Row& row = chunk.rows[i];
    LookAhead(p, chunk, i, p.out, p.value_size);
    const float sink = p.sinks ? p.sinks[row.head] : -kInfinity;
    if (sink > partial.shifts[i]) partial.RaiseShift(i, sink);
    const float shift = partial.shifts[i];
    const float key_sum = SumOfLanes(Load(partial.sums[i])), sum = key_sum + Exp(Splat(sink - shift))[0];

    // A row that saw nothing may still have met another row's NaN.
    if (key_sum == 0) partial.out.From(i).Clear(1);
    WriteRow(p.out, p.dtype, row.index, p.value_size, sum == 0 ? 0 : p.keep_scale / sum, partial.out[i]);
    // The sum keeps a NaN, which a maximum may drop.
    if (p.max_logit) p.max_logit[row.index] = MaxOfLanes(Load(&partial.largest[i * kLanes])) + 0 * key_sum;
    if (p.lse) {
      p.row_max[row.index] = sum == 0 ? 0 : shift;
      p.lse[row.index] = std::log(sum);
    }
  }
}

inline void Forward(const ForwardProblem& p, const ModCode& code, const Threads& threads) {
  const Visibility visibility(p);
  const ForwardTasks tasks(p, visibility, threads.count());
  Lazy<ForwardWorker> workers(threads.count());
  Lazy<PartialRows> whole(threads.count()), partials(tasks.partials());

  threads.ForEach(tasks.size(), [&](int64_t index, int64_t worker) {
    ForwardTask task = tasks[index];
    PartialRows& partial = task.splits == 1 ? whole.Get(worker, p, tasks.most_rows())
                                            : partials.Get(index, p, int64_t(task.chunk.rows.size()));
    workers.Get(worker, p, code, tasks.most_rows()).Attend(task.chunk, task.split, task.splits, partial);
    if (task.splits == 1) WriteOutputs(p, task.chunk, partial);
  });
  if (!tasks.partials()) return;
  threads.ForEach(tasks.partials(), [&](int64_t index, int64_t) {
    const ForwardTask task = tasks[index];
    if (task.split) return;
    for (int64_t split = 1; split < task.splits; ++split)
      partials[index].Absorb(partials[index + split], task.chunk.rows.size());
    WriteOutputs(p, task.chunk, partials[index]);
  });
}

}  // namespace
}  // namespace jaxflash::cpu
