// Launches the kernels for short sequences. jaxflash/backends/cuda/short.py is the other end.
#include <algorithm>

#include "cuda/families.h"

namespace jaxflash::cuda {
namespace {

// With fewer, hundreds of blocks would lose several percent by queueing at the counters.
constexpr int64_t kLeastDrawnRounds = 24;

// A longer run of heads reads the bias less often, and more blocks end more evenly.
constexpr int64_t kLongestRun = 8, kForwardWaves = 4;

}  // namespace

void ForwardShort(const Launcher& launcher, const ForwardProblem& problem) {
  const int64_t heads = problem.batch * problem.heads;
  const unsigned planes = problem.bias ? problem.bias_layout.Planes(problem.heads) : 1, sharers = heads / planes;
  const int64_t wave = launcher.Setting("resident") * launcher.multiprocessors();
  const int64_t run = problem.bias ? std::min(CeilDiv(heads, kForwardWaves * wave), kLongestRun) : 1;
  launcher.Launch({"short", "short_forward"}, planes * CeilDiv(sharers, run), launcher.Setting("shared"),
                  MakeParams(launcher, problem), planes, sharers);
}

void BackwardShort(const Launcher& launcher, const BackwardProblem& problem) {
  const Params p = MakeParams(launcher, problem);
  int64_t blocks = problem.batch * problem.kv_heads;
  unsigned planes = 1, sharers = 1;
  unsigned* counters = nullptr;
  if (problem.d_bias) {
    planes = problem.bias_layout.Planes(problem.heads);
    sharers = problem.batch * problem.heads / planes;
    // Each block adds to the gradient once, so there are no more of them than run together.
    const int64_t wave = launcher.Setting("resident") * launcher.multiprocessors();
    blocks = planes * std::clamp<int64_t>(wave / planes, 1, sharers);
    if (problem.batch * problem.heads >= kLeastDrawnRounds * blocks) {
      counters = launcher.Scratch<unsigned>(problem, "counters", planes);
      Clear(launcher, "short", {counters, planes}, {problem.d_bias, problem.bias_layout.elements});
    } else {
      launcher.Zero(problem.d_bias, problem.bias_layout.elements * sizeof(float));
    }
  }
  launcher.Launch({"short", "short_backward", /*starts_early=*/counters != nullptr}, blocks, launcher.Setting("shared"),
                  p, planes, sharers, counters);
}

}  // namespace jaxflash::cuda
