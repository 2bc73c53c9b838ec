// Launches the forward pass whose work is divided on the device. jaxflash/backends/cuda/tasks.py is the other end.
#include <algorithm>
#include <limits>

#include "cuda/sm80.h"

namespace jaxflash::cuda {
namespace {

constexpr int kMergeBlocksEach = 8;  // for each multiprocessor
constexpr int kGridWaves = 16;       // any further tasks go to the same blocks again

// Lists the tasks of one role, and calls run(tasks, most), which does them. Each is `parts` of the card's `wave`
// blocks.
template <typename Run>
void WithTasks(const Launcher& launcher, const Problem& problem, const Params& p, const std::string& role,
               int64_t parts, int64_t wave, Run run) {
  const auto setting = [&](const char* name) { return static_cast<int>(launcher.Setting(role + name)); };
  Tasks tasks{.tile_tokens = setting("_tokens"),
              .tile_keys = setting("_keys"),
              .least_key_tiles = setting("_least_key_tiles"),
              .counts_taken = {setting("_least_count"), setting("_end_count")},
              .tiles = setting("_tiles"),
              .wave = static_cast<int>(std::max<int64_t>(wave / parts, 1))};
  tasks.slots = std::min(problem.batch * setting("_slots"), kTaskWaves * wave / parts);
  const int64_t most = problem.batch * setting("_unsplit") + tasks.slots;
  if (most * parts > std::numeric_limits<int32_t>::max() / 2) throw std::invalid_argument("too many tiles");
  tasks.counts = launcher.Scratch<TaskCounts>(problem, role + "_counts", 1);
  tasks.list = launcher.Scratch<Task>(problem, role + "_list", most);
  tasks.merges = launcher.Scratch<Task>(problem, role + "_merges", tasks.slots / 2);
  tasks.partials = PartialRows(launcher, problem, int64_t{tasks.slots} * tasks.tile_tokens * p.heads);

  launcher.Launch({"tasks", "list_tasks", /*starts_early=*/true}, 1, 0, p, tasks);
  run(tasks, most * parts);
  if (tasks.slots > 1)
    launcher.Launch({"tasks", "merge_tasks", /*starts_early=*/true}, kMergeBlocksEach * launcher.multiprocessors(), 0,
                    p, tasks);
}

void RunPortable(const Launcher& launcher, const Problem& problem, const Params& p, const std::string& role) {
  const sm80::Tiles tiles(launcher, role);
  const unsigned row_blocks = CeilDiv(launcher.Setting(role + "_tokens") * p.group, tiles.queries);
  WithTasks(launcher, problem, p, role, int64_t{row_blocks} * p.kv_heads, tiles.wave,
            [&](const Tasks& tasks, int64_t most) {
              launcher.Launch({role, "forward", /*starts_early=*/true}, std::min(most, kGridWaves * tiles.wave),
                              tiles.shared_bytes, p, tasks, row_blocks);
            });
}

}  // namespace

void ForwardByTasks(const Launcher& launcher, const ForwardProblem& problem) {
  const Params p = MakeParams(launcher, problem);
  if (launcher.HasProgram("hopper")) {
    WithTasks(launcher, problem, p, "hopper", p.heads / launcher.Setting("hopper_packed_heads"),
              launcher.multiprocessors(),
              [&](const Tasks& tasks, int64_t most) { RunTasksSm90(launcher, "hopper", problem, p, tasks, most); });
  }
  for (const char* role : {"long", "short"})
    if (launcher.HasProgram(role)) RunPortable(launcher, problem, p, role);
}

}  // namespace jaxflash::cuda
