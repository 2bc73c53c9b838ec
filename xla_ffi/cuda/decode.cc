// Launches the decode kernels. jaxflash/backends/cuda/decode.py is the other end.
#include <algorithm>

#include "cuda/sm80.h"

namespace jaxflash::cuda {
namespace {

// From so many waves on, it does not matter how full the last one is.
constexpr int64_t kManyWaves = 6;

// Where lengths differ, so many splits for each entry keep any from outlasting the others by much.
constexpr int64_t kUnevenSplits = 4;

// Sets how many splits the batch entries share. It stays zero if splitting gains nothing.
void SetBudgets(sm80::Splits& splits, const Launcher& launcher, const Params& p, int64_t blocks_per_split,
                int64_t wave) {
  const int64_t room = launcher.Setting("split_room"), blocks = blocks_per_split * p.batch;
  if (p.batch > launcher.Setting("max_split_batch") || room == 1) return;
  // Too small a last wave would leave the memory idle for as long as a block takes.
  const int64_t least = wave * launcher.Setting("least_percent_of_wave") / 100;
  const auto ends_well = [&](int64_t all) { return all >= kManyWaves * wave || (all - 1) % wave >= least; };
  int64_t even = ends_well(blocks) ? p.batch : std::max<int64_t>(wave / blocks_per_split, p.batch);
  for (int64_t each = even / p.batch; each < room && !ends_well(each * blocks);) even = ++each * p.batch;
  const bool may_differ = p.batch > 1 && (p.query_lengths || p.key_lengths || p.offsets);
  if (even < 2 * p.batch && !may_differ) return;
  const int64_t uneven = may_differ ? std::min(kUnevenSplits * p.batch, kManyWaves * wave / blocks_per_split) : 0;
  const int64_t most = std::min<int64_t>(room * p.batch, sm80::kMaxSplitBudget);
  splits.even_budget = std::min(even, most);
  splits.budget = std::min(std::max(even, uneven), most);
}

void Merge(const Launcher& launcher, const ForwardProblem& problem, const Params& p, const sm80::Splits& splits) {
  // Many splits want the lanes of a warp spread over them, and few want the lanes along the row.
  int across = 32;
  while (across > 2 && (32 / across * 4 < splits.even_budget / p.batch || 2 * across >= problem.value_size))
    across /= 2;
  const int64_t warps = problem.batch * p.queries * p.heads * CeilDiv(problem.value_size, 4 * across);
  launcher.Launch({"decode", "merge_splits", /*starts_early=*/true}, CeilDiv(warps, kMergeWarps), 0, p, splits, across);
}

}  // namespace

void Decode(const Launcher& launcher, const ForwardProblem& problem) {
  const Params p = MakeParams(launcher, problem);
  const sm80::Tiles tiles(launcher, "decode");
  const int64_t blocks_per_split = tiles.RowBlocks(p) * p.kv_heads;
  sm80::Splits splits{
      .most = static_cast<int>(launcher.Setting("max_splits")),
      .row_blocks = static_cast<int>(tiles.RowBlocks(p)),
  };
  SetBudgets(splits, launcher, p, blocks_per_split, tiles.wave);
  // An entry whose share rounds down to nothing still takes one split. At least one entry is not among those.
  const int64_t count =
      splits.budget ? std::min<int64_t>(splits.budget + p.batch - 1, problem.batch * splits.most) : p.batch;
  if (splits.budget) splits.partials = PartialRows(launcher, problem, count * p.queries * p.heads);
  // With more blocks than fit at once, the card spreads the first ones badly. So uneven entries' jobs share blocks.
  const int64_t jobs = count * blocks_per_split, even_jobs = std::max(splits.even_budget, p.batch) * blocks_per_split;
  splits.most_jobs = jobs;
  launcher.Launch({"decode", "decode", /*starts_early=*/true}, std::min(jobs, std::max(even_jobs, tiles.wave)),
                  tiles.shared_bytes, p, splits);
  if (splits.budget) Merge(launcher, problem, p, splits);
}

}  // namespace jaxflash::cuda
