// Launches the decode kernels. jaxflash/backends/cuda/decode.py is the other end.
#include <algorithm>

#include "cuda/sm80.h"

namespace jaxflash::cuda {
namespace {

// From so many waves on, it does not matter how full the last one is.
constexpr int64_t kManyWaves = 6;

// How many splits the batch entries share, or zero if splitting gains nothing.
int Budget(const Launcher& launcher, const Params& p, int64_t blocks_per_split, int64_t wave) {
  const int64_t room = launcher.Setting("split_room"), blocks = blocks_per_split * p.batch;
  if (p.batch > launcher.Setting("max_split_batch") || room == 1) return 0;
  int64_t budget = std::max<int64_t>(wave / blocks_per_split, p.batch);
  // Too small a last wave would leave the memory idle for as long as a block takes.
  const int64_t least = wave * launcher.Setting("least_percent_of_wave") / 100;
  const auto ends_well = [&](int64_t all) { return all >= kManyWaves * wave || (all - 1) % wave >= least; };
  for (int64_t each = budget / p.batch; each < room && !ends_well(each * blocks);) budget = ++each * p.batch;
  // Where whole entries keep the memory busy, only those longer than the average are worth a merge.
  if (ends_well(blocks)) budget = std::min<int64_t>(budget, 2 * p.batch - 1);
  budget = std::min({budget, room * p.batch, int64_t{sm80::kMaxSplitBudget}});
  // Where lengths differ, a long entry takes from the shares of the short ones.
  const bool may_differ = p.batch > 1 && (p.query_lengths || p.key_lengths || p.offsets);
  return budget >= 2 * p.batch || may_differ ? budget : 0;
}

void Merge(const Launcher& launcher, const ForwardProblem& problem, const Params& p, const sm80::Splits& splits) {
  // Many splits want the lanes of a warp spread over them, and few want the lanes along the row.
  int across = 32;
  while (across > 2 && (32 / across * 4 < splits.budget / p.batch || 2 * across >= problem.value_size)) across /= 2;
  const int64_t warps = problem.batch * p.queries * p.heads * CeilDiv(problem.value_size, 4 * across);
  launcher.Launch({"decode", "merge_splits", /*starts_early=*/true}, CeilDiv(warps, kMergeWarps), 0, p, splits, across);
}

}  // namespace

void Decode(const Launcher& launcher, const ForwardProblem& problem) {
  const Params p = MakeParams(launcher, problem);
  const sm80::Tiles tiles(launcher, "decode");
  const int64_t blocks_per_split = tiles.RowBlocks(p) * p.kv_heads;
  sm80::Splits splits{
      .budget = Budget(launcher, p, blocks_per_split, tiles.wave),
      .most = static_cast<int>(launcher.Setting("max_splits")),
      .row_blocks = static_cast<int>(tiles.RowBlocks(p)),
  };
  // An entry whose share rounds down to nothing still takes one split. At least one entry is not among those.
  const int64_t count =
      splits.budget ? std::min<int64_t>(splits.budget + p.batch - 1, problem.batch * splits.most) : p.batch;
  if (splits.budget) splits.partials = PartialRows(launcher, problem, count * p.queries * p.heads);
  const int shared_bytes = splits.budget ? launcher.Setting("spreading_shared") : tiles.shared_bytes;
  launcher.Launch({"decode", "decode"}, count * blocks_per_split, shared_bytes, p, splits);
  if (splits.budget) Merge(launcher, problem, p, splits);
}

}  // namespace jaxflash::cuda
