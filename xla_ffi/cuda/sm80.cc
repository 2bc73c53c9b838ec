// Launches the portable kernels. jaxflash/backends/cuda/sm80.py is the other end.
#include "cuda/sm80.h"

#include <algorithm>

namespace jaxflash::cuda {
namespace {

using sm80::Order;
using sm80::Sums;
using sm80::Tiles;

// A section of two waves lets its short blocks fill in behind its long ones.
Order InSections(int64_t units, int64_t tiles, int64_t wave) {
  const int64_t sections = std::clamp<int64_t>(units * tiles / (2 * wave), 1, units);
  return {static_cast<int>(units), static_cast<int>(tiles), static_cast<int>(CeilDiv(units, sections))};
}

void LaunchOverQueries(const Launcher& launcher, const Kernel& kernel, const Params& p) {
  const Tiles tiles(launcher, kernel.role);
  const int64_t units = int64_t{p.batch} * p.kv_heads, blocks = tiles.RowBlocks(p);
  launcher.Launch(kernel, units * blocks, tiles.shared_bytes, p, InSections(units, blocks, tiles.wave));
}

void ClearBiasGradient(const Launcher& launcher, const BackwardProblem& problem) {
  launcher.Zero(problem.d_bias, problem.bias_layout.elements * sizeof(float));
}

void KeyGradient(const Launcher& launcher, const BackwardProblem& problem, const Params& p, float* query_sum) {
  const Tiles tiles(launcher, "key_gradient");
  const int64_t pairs = problem.batch * problem.kv_heads, key_tiles = CeilDiv(p.keys, tiles.keys);
  const int64_t enough = tiles.wave * launcher.Setting("wave_percent") / 100;
  Sums sums{.query = query_sum};
  sums.splits = std::min(CeilDiv(enough, pairs * key_tiles), launcher.Setting("max_splits"));
  sums.planes = problem.reproducible ? sums.splits : 1;
  sums.padded_keys = CeilDiv(p.keys, kStatsPadding) * kStatsPadding;
  const auto cleared = [&](const char* name, const char* width) {
    const int64_t count = sums.planes * pairs * sums.padded_keys * launcher.Setting(width);
    float* sum = sums.splits > 1 ? launcher.Scratch<float>(problem, name, count) : nullptr;
    if (sum) launcher.Zero(sum, count * sizeof(float));
    return sum;
  };
  sums.key = cleared("key_sum", "head_width");
  sums.value = cleared("value_sum", "value_width");
  if (p.d_bias && !launcher.HasProgram("bias_gradient")) ClearBiasGradient(launcher, problem);

  const int64_t units = pairs * sums.splits;
  launcher.Launch({"key_gradient", "key_gradient"}, units * key_tiles, tiles.shared_bytes, p,
                  InSections(units, key_tiles, tiles.wave), sums);

  const auto round = [&](const char* name, int64_t rows) {
    launcher.Launch({"key_gradient", name}, rows / (16 * sm80::kRoundingWarps), 0, p, sums);
  };
  if (sums.query) round("round_d_query", pairs * p.group * p.padded_queries);
  if (sums.key) round("round_d_key", pairs * sums.padded_keys);
  if (sums.value) round("round_d_value", pairs * sums.padded_keys);
}

}  // namespace

void ForwardSm80(const Launcher& launcher, const ForwardProblem& problem) {
  LaunchOverQueries(launcher, {"forward", "sm80_forward"}, MakeParams(launcher, problem));
}

void BackwardSm80(const Launcher& launcher, const BackwardProblem& problem) {
  const Params p = MakeParams(launcher, problem);
  const int64_t width = launcher.HasProgram("key_gradient") ? launcher.Setting("head_width") : 0;
  float* query_sum = launcher.Scratch<float>(problem, "query_sum", problem.batch * p.heads * p.padded_queries * width);
  PrepareRows(launcher, p, query_sum, query_sum ? width : 0);
  if (launcher.HasProgram("key_gradient")) KeyGradient(launcher, problem, p, query_sum);
  if (launcher.HasProgram("query_gradient")) LaunchOverQueries(launcher, {"query_gradient", "query_gradient"}, p);
  if (launcher.HasProgram("bias_gradient")) BiasGradientSm80(launcher, problem, p);
  SumHeads(launcher, p);
  RoundCapturedSums(launcher, problem, p);
}

void BiasGradientSm80(const Launcher& launcher, const BackwardProblem& problem, const Params& p) {
  const Tiles tiles(launcher, "bias_gradient");
  const Broadcast& layout = problem.bias_layout;
  const int64_t planes = layout.Planes(p.heads);
  const int64_t rows = layout.query_stride ? p.queries : 1, columns = layout.key_stride ? p.keys : 1;
  if (planes * rows * columns < layout.elements) ClearBiasGradient(launcher, problem);
  const int64_t blocks = planes * CeilDiv(rows, tiles.queries) * CeilDiv(columns, tiles.keys);
  launcher.Launch({"bias_gradient", "bias_gradient"}, blocks, tiles.shared_bytes, p);
}

}  // namespace jaxflash::cuda
