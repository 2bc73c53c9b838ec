#include "cuda/common.h"

#include <algorithm>

namespace jaxflash::cuda {
namespace {

Strides StridesOf(const Broadcast& layout) {
  if (layout.batch_axes.size() > kMaxBatchAxes) throw std::invalid_argument("an array has too many batch axes");
  Strides strides{};
  strides.query = layout.query_stride;
  strides.key = layout.key_stride;
  strides.plane = layout.rows * layout.columns;
  strides.head = layout.head_stride / strides.plane;
  for (const Broadcast::Axis& axis : layout.batch_axes) {
    strides.batch_size[strides.batch_axes] = axis.size;
    strides.batch[strides.batch_axes++] = axis.stride / strides.plane;
  }
  return strides;
}

PoolStrides PoolStridesOf(const PoolLayout& pool) {
  return {int(pool.layers),    int(pool.pages),     unsigned(pool.layer), unsigned(pool.page),
          unsigned(pool.slot), unsigned(pool.head), unsigned(pool.side)};
}

Params Describe(const Problem& problem) {
  Params p{static_cast<const OperandArrays&>(problem), static_cast<const StaticOptions&>(problem)};
  static_cast<TangentArrays&>(p) = problem;
  p.batch = problem.batch;
  p.queries = problem.queries;
  p.keys = problem.keys;
  p.heads = problem.heads;
  p.kv_heads = problem.kv_heads;
  p.group = problem.heads / problem.kv_heads;
  p.offset_per_query = problem.offset_per_query;
  p.inverse_softcap = problem.softcap ? 1 / problem.softcap : 0;
  ConvertLayouts(problem, p, StridesOf);
  if (problem.page_table) p.pool = PoolStridesOf(problem.pool);
  p.sequences = problem.sequences;
  p.value_row_size = problem.value_row_size;
  p.draft_width = problem.draft_width;
  // To the kernels, a ragged batch is segments whose spans are already known.
  p.key_spans = reinterpret_cast<Span*>(const_cast<int*>(problem.token_spans));
  return p;
}

void SummariseSegments(const Launcher& launcher, const Problem& problem, Params& p) {
  const auto spans = [&](const char* name, int64_t each) {
    return launcher.Scratch<Span>(problem, name, problem.batch * each);
  };
  p.query_cells = spans("query_cells", CeilDiv(p.queries, kSegmentCell));
  p.key_cells = spans("key_cells", CeilDiv(p.keys, kSegmentCell));
  p.key_spans = spans("key_spans", p.queries);
  p.query_spans = spans("query_spans", p.keys);
  const int64_t cells = problem.batch * (CeilDiv(p.queries, kSegmentCell) + CeilDiv(p.keys, kSegmentCell));
  launcher.Launch({"summaries", "summarise_segments"}, CeilDiv(cells, kSummaryWarps), 0, p);
  launcher.Launch({"summaries", "span_segments"}, CeilDiv(cells, kSummaryWarps), 0, p);
}

void SummariseMask(const Launcher& launcher, const Problem& problem, Params& p) {
  const int64_t rows = p.mask_strides.query ? p.queries : 1, columns = p.mask_strides.key ? p.keys : 1;
  p.mask_cell_rows = CeilDiv(rows, kMaskCell);
  p.mask_cell_columns = CeilDiv(columns, kMaskCell);
  const int64_t planes = problem.mask_layout.elements / p.mask_strides.plane;
  const int64_t cells = planes * p.mask_cell_rows * p.mask_cell_columns;
  p.mask_cells = launcher.Scratch<unsigned char>(problem, "mask_cells", cells);
  if (p.mask_cells) launcher.Launch({"summaries", "summarise_mask"}, cells, 0, p);
}

Params WithSummaries(const Launcher& launcher, const Problem& problem) {
  Params p = Describe(problem);
  if (!launcher.HasProgram("summaries")) return p;
  if (p.query_segments) SummariseSegments(launcher, problem, p);
  if (p.mask) SummariseMask(launcher, problem, p);
  return p;
}

void ClearCapturedSums(const Launcher& launcher, const BackwardProblem& problem, Params& p) {
  for (int i = 0; i < kMaxTail; ++i) {
    if (!p.d_captured[i]) continue;
    const int64_t elements = problem.captured_layout[i].elements;
    launcher.Zero(p.d_captured[i], elements * sizeof(float));
    p.exact_sums[i] = launcher.Scratch<long long>(problem, "exact_sums_" + std::to_string(i), elements * kLimbs);
    if (p.exact_sums[i]) launcher.Zero(p.exact_sums[i], elements * kLimbs * sizeof(long long));
  }
}

}  // namespace

Params MakeParams(const Launcher& launcher, const ForwardProblem& problem) {
  Params p = WithSummaries(launcher, problem);
  static_cast<OutputArrays&>(p) = problem;
  return p;
}

Params MakeParams(const Launcher& launcher, const BackwardProblem& problem) {
  Params p = WithSummaries(launcher, problem);
  static_cast<OutputArrays&>(p) = problem;
  static_cast<CotangentArrays&>(p) = problem;
  static_cast<GradientArrays&>(p) = problem;
  p.padded_queries = CeilDiv(p.queries, kStatsPadding) * kStatsPadding;
  const int64_t rows = problem.batch * problem.heads * p.padded_queries;
  p.stat_lse = launcher.Scratch<float>(problem, "stat_lse", rows);
  p.stat_delta = launcher.Scratch<float>(problem, "stat_delta", rows);
  p.stat_max = launcher.Scratch<float>(problem, "stat_max", rows);
  p.stat_d_scale = launcher.Scratch<float>(problem, "stat_d_scale", rows);
  ClearCapturedSums(launcher, problem, p);
  return p;
}

Partials PartialRows(const Launcher& launcher, const Problem& problem, int64_t rows) {
  return {launcher.Scratch<float>(problem, "split_outputs", rows * problem.value_size),
          launcher.Scratch<float>(problem, "split_softmax", rows * 2)};
}

void Clear(const Launcher& launcher, const std::string& role, Words counters, Words sums) {
  const int64_t wanted = CeilDiv(std::max(counters.count, sums.count), 8 * kClearingThreads);
  const int64_t blocks = std::min<int64_t>(wanted, 8 * launcher.multiprocessors());
  if (blocks) launcher.Launch({role, "clear", /*starts_early=*/true}, blocks, 0, counters, sums);
}

void PrepareRows(const Launcher& launcher, const Params& p, float* accumulator, int floats_per_row) {
  const int64_t blocks = int64_t{p.batch} * p.heads * (p.padded_queries / kStatsPadding);
  launcher.Launch({"rows", "prepare_rows", /*starts_early=*/true}, blocks, 0, p, accumulator, floats_per_row);
}

void RoundCapturedSums(const Launcher& launcher, const BackwardProblem& problem, const Params& p) {
  for (int i = 0; i < kMaxTail; ++i) {
    if (!p.exact_sums[i]) continue;
    const int64_t elements = problem.captured_layout[i].elements;
    launcher.Launch({"round_sums", "round_sums"}, CeilDiv(elements, kRoundedAtOnce), 0, p.d_captured[i],
                    p.exact_sums[i], elements);
  }
}

void SumHeads(const Launcher& launcher, const Params& p) {
  if (p.d_sinks || p.d_scales) launcher.Launch({"rows", "sum_heads"}, int64_t{p.batch} * p.heads, 0, p);
}

}  // namespace jaxflash::cuda
