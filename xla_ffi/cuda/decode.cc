// Launches the decode kernels. jaxflash/backends/cuda/decode.py is the other end.
#include <algorithm>

#include "cuda/sm80.h"

namespace jaxflash::cuda {
namespace {

// Every block looks at every batch entry's length, which has to stay cheap.
constexpr int64_t kMaxSplitBatch = 256;

// How many splits the batch entries share: one wave of blocks, or zero if splitting gains nothing.
int Budget(const Launcher& launcher, const Params& p, int64_t blocks_per_split, int64_t wave) {
  const int64_t wanted = std::max(wave / blocks_per_split, launcher.Setting("spare_splits") * p.batch);
  const int64_t budget = std::min({wanted, launcher.Setting("split_room") * p.batch, int64_t{sm80::kMaxSplitBudget}});
  return p.batch <= kMaxSplitBatch && budget >= 2 * p.batch ? budget : 0;
}

void Merge(const Launcher& launcher, const ForwardProblem& problem, const Params& p, const sm80::Splits& splits) {
  // Many splits want the lanes of a warp spread over them, and few want the lanes along the row.
  int across = 32;
  while (across > 2 && (32 / across * 4 < splits.budget / p.batch || 2 * across >= problem.value_size)) across /= 2;
  const int64_t warps = problem.batch * p.queries * p.heads * CeilDiv(problem.value_size, 4 * across);
  launcher.Launch({"decode", "merge_splits", bool(launcher.Setting("early") & 1)}, CeilDiv(warps, sm80::kMergeWarps), 0,
                  p, splits, across);
}

}  // namespace

void Decode(const Launcher& launcher, const ForwardProblem& problem) {
  const Params p = Plan(launcher, problem);
  const sm80::Tiles tiles(launcher, "decode");
  const int64_t blocks_per_split = tiles.RowBlocks(p) * p.kv_heads;
  const sm80::Splits splits{
      .budget = Budget(launcher, p, blocks_per_split, tiles.wave),
      .most = static_cast<int>(launcher.Setting("max_splits")),
      .row_blocks = static_cast<int>(tiles.RowBlocks(p)),
      .of_entry = launcher.Scratch<Span>(problem, "entry_splits"),
      .outputs = launcher.Scratch<float>(problem, "split_outputs"),
      .softmax = launcher.Scratch<float>(problem, "split_softmax"),
  };
  // An entry whose share rounds down to nothing still takes one split. At least one entry is not among those.
  const int64_t count =
      splits.budget ? std::min<int64_t>(splits.budget + p.batch - 1, problem.batch * splits.most) : p.batch;
  launcher.Launch({"decode", "decode", bool(launcher.Setting("early") & 2)}, count * blocks_per_split,
                  tiles.shared_bytes, p, splits);
  if (splits.budget && launcher.Setting("early") < 4) Merge(launcher, problem, p, splits);
}

}  // namespace jaxflash::cuda
