// Shares the forward pass among the threads.
#pragma once

#include "cpu/kernels/chunks.h"

namespace jaxflash::cpu {
namespace {

// One of `splits` shares of a chunk's keys. The shares of a chunk are consecutive tasks.
struct ForwardTask {
  Chunk chunk;
  int64_t split, splits;
};

// Each run gets tasks in proportion to its work. Its rows are cut into chunks, and if those are too few, as in
// decoding, so are each chunk's keys.
class ForwardTasks {
 public:
  ForwardTasks(const Problem& p, const Visibility& visibility, int64_t threads)
      : visibility_(visibility), group_(p.heads / p.kv_heads) {
    const std::vector<Run> runs = visibility.Runs();
    double total = 0;
    for (const Run& run : runs) total += Work(run) * p.kv_heads;
    for (const Run& run : runs) {
      const double share = threads == 1 ? 0 : kTasksPerThread * threads * Work(run) / total;
      cuts_.push_back(Divide(p, run, std::max(1.0, std::ceil(share - 1e-6))));
    }
    // The split ones go first, and then the longest.
    std::stable_sort(cuts_.begin(), cuts_.end(), [&](const Cut& a, const Cut& b) {
      return std::pair(a.splits > 1, Work(a.run)) > std::pair(b.splits > 1, Work(b.run));
    });
    for (Cut& cut : cuts_) {
      cut.first_task = size_;
      size_ += p.kv_heads * cut.chunks * cut.splits;
      if (cut.splits > 1) partials_ = size_;
      most_rows_ = std::max(most_rows_, cut.chunk_rows);
    }
  }

  int64_t size() const { return size_; }
  int64_t partials() const { return partials_; }  // how many of the first tasks have only a share of their keys
  int64_t most_rows() const { return most_rows_; }

  ForwardTask operator[](int64_t index) const {
    const Cut& cut =
        std::partition_point(cuts_.begin(), cuts_.end(), [&](const Cut& one) { return one.first_task <= index; })[-1];
    const int64_t split = (index - cut.first_task) % cut.splits, chunk = (index - cut.first_task) / cut.splits;
    const Range all{cut.run.queries.begin * group_, cut.run.queries.end * group_};
    // The last rows go first, since under a causal mask they take longest.
    const int64_t first = all.begin + (cut.chunks - 1 - chunk % cut.chunks) * cut.chunk_rows;
    const Range rows = Range{first, first + cut.chunk_rows} & all;
    return {visibility_.Describe(cut.run, chunk / cut.chunks, rows), split, cut.splits};
  }

 private:
  static constexpr int64_t kTasksPerThread = 4, kFewestTilesPerSplit = 4;

  struct Cut {
    Run run;
    int64_t chunks, chunk_rows, splits, first_task;  // the first three for each KV head
  };

  double Work(const Run& run) const {
    return (run.queries.size() * group_ + kRowsPerRead) * (run.length - run.origin + 1);
  }

  Cut Divide(const Problem& p, const Run& run, int64_t tasks) const {
    const int64_t rows = run.queries.size() * group_;
    int64_t chunks = std::max(CeilDiv(rows, ChunkCapacity(p.head_size + p.value_size)),
                              std::min(tasks, CeilDiv(rows, 2 * kFewestRows)));
    const int64_t chunk_rows = chunks > 1 ? RoundUp(CeilDiv(rows, chunks), kProductRows) : rows;
    chunks = CeilDiv(rows, chunk_rows);
    const int64_t most_splits = p.batch_invariant ? 1 : CeilDiv(tasks, chunks);
    return {run, chunks, chunk_rows,
            std::clamp(run.length / (kFewestTilesPerSplit * kTileKeys), int64_t(1), most_splits)};
  }

  const Visibility& visibility_;
  int64_t group_, size_ = 0, partials_ = 0, most_rows_ = 0;
  std::vector<Cut> cuts_;
};

}  // namespace
}  // namespace jaxflash::cpu
