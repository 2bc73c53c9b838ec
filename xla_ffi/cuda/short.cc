// Launches the backward kernel for short sequences. jaxflash/backends/cuda/short.py is the other end.
#include <algorithm>

#include "cuda/families.h"

namespace jaxflash::cuda {
namespace {

// With fewer, hundreds of blocks would lose several percent by queueing at the counters.
constexpr int64_t kLeastDrawnRounds = 24;

}  // namespace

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
