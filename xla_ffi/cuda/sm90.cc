// Launches the Hopper kernels that jaxflash/backends/cuda/sm90 chose.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "cuda/families.h"
#include "cuda/sm90_maps.h"

namespace jaxflash::cuda {
namespace {

Divisor DivisorOf(int64_t value) {
  const unsigned shift = std::bit_width(uint64_t(value - 1));
  return {unsigned(value), unsigned((((uint64_t{1} << shift) - value) << 32) / value + 1), shift};
}

// `parts` is the units of one batch entry, and `role`'s settings say how to order them.
Schedule ScheduleOf(const Launcher& launcher, const std::string& role, const Problem& problem, int64_t parts,
                    int64_t tiles) {
  const int64_t batch = problem.batch;
  const bool paired = launcher.Setting(role + "_paired"), batch_inner = launcher.Setting(role + "_batch_inner");
  const int64_t units = batch * parts, unit_jobs = paired ? CeilDiv(tiles, 2) : tiles;
  if (units * unit_jobs > std::numeric_limits<int32_t>::max() / 2) throw std::invalid_argument("too many tiles");
  const int64_t section = std::min(launcher.Setting(role + "_section"), units), sections = CeilDiv(units, section);
  const int64_t jobs = units * unit_jobs;
  return {.jobs = int(jobs),
          .tiles = int(tiles),
          .sections = int(sections),
          .paired = paired,
          .sorted = launcher.Scratch<int>(problem, role + "_sorted", jobs),
          .section_jobs = DivisorOf(section * unit_jobs),
          .section_units = DivisorOf(section),
          .last_section_units = DivisorOf(units - (sections - 1) * section),
          .inner_units = DivisorOf(batch_inner ? batch : parts),
          .batch_inner = batch_inner};
}

TokenArray QuerySide(const Problem& p, const void* data, int64_t size) {
  return {data, p.batch, p.queries, p.heads, size, p.query_lengths != nullptr};
}

TokenArray KeySide(const Problem& p, const void* data, int64_t size) {
  return {data, p.batch, p.keys, p.kv_heads, size, p.key_lengths != nullptr};
}

bool HasDirection(const Problem& p) { return p.t_query || p.t_key || p.t_value; }

// Maps the tangents of those operands that move, in boxes like the operands' own.
template <typename Plan>
void MapDirection(Plan& plan, const Problem& p, int tokens, int heads, int keys) {
  if (p.t_query) plan.query.tangent = TokenMap(QuerySide(p, p.t_query, p.head_size), tokens, heads);
  if (p.t_key) plan.key.tangent = TokenMap(KeySide(p, p.t_key, p.head_size), keys);
  if (p.t_value) plan.value.tangent = TokenMap(KeySide(p, p.t_value, p.value_size), keys);
}

Words WordsOf(Counters* counters) { return {counters, counters ? kCounterBytes / 4 : 0}; }

// Gives the plan its `counters` if the blocks have jobs to draw, and clears those and the `sums` first.
template <typename Plan>
void LaunchPersistent(const Launcher& launcher, const Kernel& kernel, const Problem& problem, const Params& params,
                      Plan& plan, Counters*& counters, int jobs, Words sums = {}) {
  if (jobs > launcher.multiprocessors()) counters = launcher.Scratch<Counters>(problem, kernel.role + "_counters", 1);
  Clear(launcher, kernel.role, WordsOf(counters), sums);
  launcher.Launch({kernel.role, kernel.name, /*starts_early=*/true}, std::min(jobs, launcher.multiprocessors()),
                  kMaxSharedBytes, params, plan);
}

// The polynomial is within 1.7e-5 of tanh wherever that is at most one half: see kernels/sm90/shortcuts.cuh.
void PlanCap(QueryMajor& plan, const Problem& problem) {
  constexpr double kTanhTerms[] = {1, -0.33123035, 0.11217369};
  for (int i = 0; i < 3; ++i)
    plan.cap_terms[i] = kTanhTerms[i] * std::pow(problem.scale / problem.softcap, 2 * i) * problem.scale / std::log(2);
}

// A plan with its queries, and how they make the rows of a warpgroup.
QueryMajor PlanRows(const Problem& problem, int packed_heads) {
  QueryMajor plan{};
  plan.packed_heads = packed_heads;
  plan.warpgroup_tokens = 64 / packed_heads;
  plan.row_to_token = CeilDiv(1 << 16, packed_heads);
  plan.group = DivisorOf(problem.heads / problem.kv_heads);
  if (problem.softcap) PlanCap(plan, problem);
  plan.query = TokenMap(QuerySide(problem, problem.query, problem.head_size), plan.warpgroup_tokens, packed_heads);
  return plan;
}

// Launches the forward or the dQ kernel over `queries` queries.
void LaunchQueryMajor(const Launcher& launcher, const Kernel& kernel, const Problem& problem, const Params& params,
                      int64_t queries, void* result, int64_t result_size) {
  const auto setting = [&](const char* name) { return launcher.Setting(kernel.role + name); };
  const int heads = setting("_packed_heads"), tokens = 64 / heads, consumers = setting("_consumers");
  QueryMajor plan = PlanRows(problem, heads);
  plan.key = TokenMap(KeySide(problem, problem.key, problem.head_size), setting("_tile"));
  plan.value = TokenMap(KeySide(problem, problem.value, problem.value_size), setting("_tile"));
  MapDirection(plan, problem, tokens, heads, setting("_tile"));
  if (setting("_stages_bias")) plan.bias = BiasMap(problem, problem.bias, 64 * consumers);
  if (params.d_out) {
    plan.out = TokenMap(QuerySide(problem, params.out, problem.value_size), tokens, heads);
    plan.d_out = TokenMap(QuerySide(problem, params.d_out, problem.value_size), tokens, heads);
  }
  if (result)
    plan.result = TokenMap({result, problem.batch, problem.queries, problem.heads, result_size, false}, tokens, heads);
  plan.schedule =
      ScheduleOf(launcher, kernel.role, problem, problem.heads / heads, CeilDiv(queries, consumers * tokens));
  const int64_t fp8_tiles = problem.batch * problem.kv_heads * CeilDiv(problem.keys, kFp8Keys);
  const int64_t fp8_tile_bytes = (CeilDiv(problem.value_size, 16) * 16 + 2 * sizeof(float)) * kFp8Keys;  // Fp8Values
  plan.fp8_values = launcher.Scratch<char>(problem, "fp8_values", fp8_tiles * fp8_tile_bytes);
  if (plan.fp8_values) launcher.Launch({kernel.role, "transpose_values"}, fp8_tiles, 0, params, plan);
  LaunchPersistent(launcher, kernel, problem, params, plan, plan.schedule.counters, plan.schedule.jobs);
}

// Returns the most jobs that any of them shares.
int PlanTails(KeyMajor& plan, const Launcher& launcher, const Problem& problem) {
  // The scratch has room for so many shared jobs of each unit.
  const int64_t jobs = plan.schedule.jobs, room = problem.batch * problem.kv_heads * launcher.Setting("keys_room");
  int64_t most_shared = 0;
  bool differ = false;
  for (int cut = 0; cut < kCuts; ++cut) {
    const int64_t shared = std::min({launcher.Setting("keys_shared_jobs_" + std::to_string(cut)), room, jobs});
    const int64_t shares = launcher.Setting("keys_shares_" + std::to_string(cut));
    plan.tails[cut] = {int(jobs - shared), int(jobs + shared * (shares - 1)), DivisorOf(shares)};
    differ |= plan.tails[cut].whole_jobs != plan.tails[0].whole_jobs || shares != plan.tails[0].shares.value;
    most_shared = std::max(most_shared, shared);
  }
  // The roll is complete only once a block has finished a job.
  plan.common_draws = jobs - most_shared;
  plan.has_cuts = differ && plan.common_draws >= plan.multiprocessors && jobs > plan.multiprocessors;
  return plan.has_cuts ? most_shared : jobs - plan.tails[0].whole_jobs;
}

// Launches the dK and dV kernel for one slice of their columns.
void LaunchKeyMajor(const Launcher& launcher, const Problem& problem, const Params& params, float* d_query_sums,
                    int slice) {
  const std::string role = "keys";
  const auto setting = [&](const char* name) { return launcher.Setting(role + name); };
  const int queries = setting("_tile"), keys = setting("_keys");
  KeyMajor plan{};
  plan.query = TokenMap(QuerySide(problem, problem.query, problem.head_size), queries);
  plan.d_out = TokenMap(QuerySide(problem, params.d_out, problem.value_size), queries);
  plan.key = TokenMap(KeySide(problem, problem.key, problem.head_size), keys);
  plan.value = TokenMap(KeySide(problem, problem.value, problem.value_size), keys);
  MapDirection(plan, problem, queries, 1, keys);
  if (setting("_stages_bias")) plan.bias = BiasMap(problem, problem.bias, queries);
  plan.schedule = ScheduleOf(launcher, role, problem, problem.kv_heads, CeilDiv(problem.keys, keys));
  if (plan.schedule.sorted) launcher.Launch({role, "sort_key_tiles"}, 1, 0, params, plan.schedule);
  plan.alternates = setting("_alternates");
  plan.is_reproducible = problem.reproducible;
  plan.heads_inner = setting("_heads_inner");
  plan.d_query_sums = d_query_sums;
  plan.slice = slice;
  plan.multiprocessors = launcher.multiprocessors();
  const int most_shared = PlanTails(plan, launcher, problem);
  plan.slots = problem.reproducible ? plan.tails[0].shares.value : 1;

  const int64_t shared_tiles = int64_t{most_shared} << plan.schedule.paired;
  const int64_t sums_bytes = shared_tiles * setting("_tile_sums_bytes");
  plan.key_sums = launcher.Scratch<float>(problem, "key_sums", sums_bytes / sizeof(float));
  LaunchPersistent(launcher, {role, HasDirection(problem) ? "second_order_keys" : "backward_keys"}, problem, params,
                   plan, plan.schedule.counters, plan.tails[0].draws, {plan.key_sums, sums_bytes / 4});
  if (shared_tiles)
    launcher.Launch({role, "finish_keys", /*starts_early=*/true}, 2 * shared_tiles * keys / 64, 0, params, plan);
}

void LaunchBiasMajor(const Launcher& launcher, const BackwardProblem& problem, const Params& params) {
  const int keys = launcher.Setting("bias_keys");
  BiasMajor plan{};
  plan.query = TokenMap(QuerySide(problem, problem.query, problem.head_size), kBiasQueries);
  plan.d_out = TokenMap(QuerySide(problem, problem.d_out, problem.value_size), kBiasQueries);
  plan.key = TokenMap(KeySide(problem, problem.key, problem.head_size), keys);
  plan.value = TokenMap(KeySide(problem, problem.value, problem.value_size), keys);
  plan.bias = BiasMap(problem, problem.bias, kBiasQueries);
  plan.d_bias = BiasMap(problem, problem.d_bias, kBiasQueries);
  const Broadcast& layout = problem.bias_layout;
  const int64_t planes = layout.Planes(problem.heads);
  const bool has_spare_copies = planes * params.bias_strides.plane < layout.elements;
  if (has_spare_copies) launcher.Zero(problem.d_bias, layout.elements * ByteWidth(problem.d_bias_dtype));
  plan.sharers = problem.batch * problem.heads / planes;
  plan.tiles = planes * CeilDiv(problem.queries, kBiasQueries) * CeilDiv(problem.keys, keys);
  // The scratch has room for so many tiles of each unit.
  const int64_t room = launcher.Setting("bias_room") * problem.batch * problem.kv_heads / plan.tiles;
  plan.shares = std::max<int64_t>(std::min({launcher.Setting("bias_shares"), room, int64_t{plan.sharers}}), 1);
  const int64_t shared_tiles = plan.shares > 1 ? plan.shares * plan.tiles : 0;
  plan.sums = launcher.Scratch<float>(problem, "bias_sums", shared_tiles * kBiasQueries * keys);
  LaunchPersistent(launcher, {"bias", "backward_bias"}, problem, params, plan, plan.counters, plan.tiles * plan.shares);
  if (plan.shares > 1) launcher.Launch({"bias", "join_shares"}, plan.tiles * keys / 8, 0, params, plan);
}

void LaunchBand(const Launcher& launcher, const BackwardProblem& problem, const Params& params) {
  const int tokens = launcher.Setting("band_step_tokens"), keys = launcher.Setting("band_keys");
  Band band{};
  band.query = TokenMap(QuerySide(problem, problem.query, problem.head_size), tokens, params.group);
  band.out = TokenMap(QuerySide(problem, problem.out, problem.value_size), tokens, params.group);
  band.d_out = TokenMap(QuerySide(problem, problem.d_out, problem.value_size), tokens, params.group);
  band.key = TokenMap(KeySide(problem, problem.key, problem.head_size), keys);
  band.value = TokenMap(KeySide(problem, problem.value, problem.value_size), keys);
  const int steps = CeilDiv(problem.queries, tokens);
  int most_runs = 1;
  for (int cut = 0; cut < kCuts; ++cut) {
    const int runs = launcher.Setting("band_runs_" + std::to_string(cut));
    band.cuts[cut] = {runs, steps / runs, steps % runs};
    most_runs = std::max(most_runs, runs);
  }
  const int64_t blocks = problem.batch * problem.kv_heads * most_runs;
  band.seams = launcher.Scratch<float>(problem, "seams", blocks * (4 * (keys - tokens) * 64 + kBandRows));  // RunSums
  band.counters = launcher.Scratch<Counters>(problem, "band_counters", 1);
  Clear(launcher, "band", WordsOf(band.counters));
  band.multiprocessors = launcher.multiprocessors();
  launcher.Launch({"band", "backward_band", /*starts_early=*/true}, blocks, kMaxSharedBytes, params, band);
  if (most_runs > 1 || params.d_sinks)
    launcher.Launch({"band", "join_runs", /*starts_early=*/true}, blocks, 0, params, band);
}

}  // namespace

void ForwardSm90(const Launcher& launcher, const ForwardProblem& problem) {
  Problem in_pairs = problem;  // the tensor maps count in 16 bits
  if (problem.dtype == DType::kFloat8E4M3) in_pairs.head_size /= 2;
  LaunchQueryMajor(launcher, {"forward", "forward"}, in_pairs, MakeParams(launcher, problem), problem.queries,
                   problem.out, problem.value_size);
}

void RunTasksSm90(const Launcher& launcher, const std::string& role, const Problem& problem, const Params& params,
                  const Tasks& tasks, int64_t most_jobs) {
  QueryMajor plan = PlanRows(problem, launcher.Setting(role + "_packed_heads"));
  const int64_t in_pairs = 2 / ByteWidth(problem.key_dtype);  // the tensor maps count in 16 bits
  const int64_t head_size = problem.head_size / in_pairs, value_size = problem.value_size / in_pairs;
  if (problem.page_table) {
    const int box = launcher.Setting(role + "_box_keys");
    plan.key = PoolMap(problem, problem.key, 0, head_size, head_size, box);
    plan.value = PoolMap(problem, problem.value, problem.pool.side, value_size, problem.value_row_size / in_pairs, box);
  } else {
    plan.key = TokenMap(KeySide(problem, problem.key, head_size), tasks.tile_keys);
    plan.value = TokenMap(KeySide(problem, problem.value, value_size), tasks.tile_keys);
  }
  plan.schedule.inner_units = DivisorOf(problem.heads / plan.packed_heads);
  plan.tasks = tasks;
  launcher.Launch({role, "forward", /*starts_early=*/true}, std::min<int64_t>(most_jobs, launcher.multiprocessors()),
                  kMaxSharedBytes, params, plan);
}

void TangentSm90(const Launcher& launcher, const ForwardProblem& problem) {
  LaunchQueryMajor(launcher, {"forward", "tangent"}, problem, MakeParams(launcher, problem), problem.queries,
                   problem.t_out, problem.value_size);
}

void BackwardSm90(const Launcher& launcher, const BackwardProblem& problem) {
  Params params = MakeParams(launcher, problem);
  if (launcher.HasProgram("band")) return LaunchBand(launcher, problem, params);
  if (launcher.Setting("stats_in_d_query")) {
    params.stat_lse = static_cast<float*>(problem.d_query);
    params.stat_delta = params.stat_lse + problem.batch * problem.heads * params.padded_queries;
  }
  const int64_t rows = problem.batch * problem.heads * params.padded_queries;
  float* const d_query_sums = launcher.Scratch<float>(problem, "d_query_sums", rows * problem.head_size);
  if (launcher.Setting("prepares_rows")) PrepareRows(launcher, params, d_query_sums, problem.head_size);
  if (launcher.HasProgram("bias")) {
    LaunchBiasMajor(launcher, problem, params);
  } else if (params.d_bias && problem.reproducible) {
    BiasGradientSm80(launcher, problem, params);
  } else if (params.d_bias) {
    launcher.Zero(params.d_bias, problem.bias_layout.elements * sizeof(float));
  }
  if (launcher.HasProgram("queries")) {
    const char* name = HasDirection(problem) ? "second_order_queries" : "backward_queries";
    LaunchQueryMajor(launcher, {"queries", name}, problem, params, params.padded_queries, params.d_query,
                     problem.head_size);
  }
  RoundCapturedSums(launcher, problem, params);
  if (launcher.HasProgram("keys")) {
    for (int slice = 0; slice < launcher.Setting("keys_slices"); ++slice)
      LaunchKeyMajor(launcher, problem, params, d_query_sums, slice);
  } else {
    SumHeads(launcher, params);
  }
  if (d_query_sums) {
    launcher.Launch({"keys", "finish_queries", /*starts_early=*/true},
                    problem.batch * problem.heads * CeilDiv(problem.queries, 64), 0, params, d_query_sums);
  }
}

}  // namespace jaxflash::cuda
