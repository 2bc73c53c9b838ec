#include "cuda/common.h"

namespace jaxflash::cuda {
namespace {

constexpr int kPlanWarps = 4;

Strides StridesOf(const Broadcast& layout, const Problem& problem) {
  if (layout.batch_axes.size() > kMaxBatchAxes) throw std::invalid_argument("a bias or mask has too many batch axes");
  Strides strides{};
  strides.query = layout.query_stride;
  strides.key = layout.key_stride;
  strides.plane = (strides.query ? problem.queries : 1) * (strides.key ? problem.keys : 1);
  strides.head = layout.head_stride / strides.plane;
  for (const Broadcast::Axis& axis : layout.batch_axes) {
    strides.batch_size[strides.batch_axes] = axis.size;
    strides.batch[strides.batch_axes++] = axis.stride / strides.plane;
  }
  return strides;
}

Params Describe(const Problem& problem) {
  Params p{};
  p.batch = problem.batch;
  p.queries = problem.queries;
  p.keys = problem.keys;
  p.heads = problem.heads;
  p.kv_heads = problem.kv_heads;
  p.group = problem.heads / problem.kv_heads;
  p.left = problem.left;
  p.right = problem.right;
  p.offset = problem.offset;
  p.offset_per_query = problem.offset_per_query;
  p.scale = problem.scale;
  p.softcap = problem.softcap;
  p.inverse_softcap = problem.softcap ? 1 / problem.softcap : 0;
  p.keep_scale = problem.keep_scale;
  p.dropout_threshold = problem.dropout_threshold;
  p.query = problem.query;
  p.key = problem.key;
  p.value = problem.value;
  p.bias = problem.bias;
  p.mask = problem.mask;
  p.bias_strides = StridesOf(problem.bias_layout, problem);
  p.mask_strides = StridesOf(problem.mask_layout, problem);
  p.sinks = problem.sinks;
  p.alibi_slopes = problem.alibi_slopes;
  p.scales = problem.scales;
  p.dropout_seeds = problem.dropout_seeds;
  p.query_lengths = problem.query_lengths;
  p.key_lengths = problem.key_lengths;
  p.offsets = problem.offsets;
  p.query_segments = problem.query_segments;
  p.key_segments = problem.key_segments;
  p.page_table = problem.page_table;
  p.page_size = problem.page_size;
  p.pages = problem.pages;
  return p;
}

void PlanSegments(const Launcher& launcher, const Problem& problem, Params& p) {
  p.query_cells = launcher.Scratch<Span>(problem, "query_cells");
  p.key_cells = launcher.Scratch<Span>(problem, "key_cells");
  p.key_spans = launcher.Scratch<Span>(problem, "key_spans");
  p.query_spans = launcher.Scratch<Span>(problem, "query_spans");
  const int64_t cells = problem.batch * (CeilDiv(p.queries, kSegmentCell) + CeilDiv(p.keys, kSegmentCell));
  launcher.Launch({"plan", "summarise_segments"}, CeilDiv(cells, kPlanWarps), 0, p);
  launcher.Launch({"plan", "span_segments"}, CeilDiv(cells, kPlanWarps), 0, p);
}

void PlanMask(const Launcher& launcher, const Problem& problem, Params& p) {
  const int64_t rows = p.mask_strides.query ? p.queries : 1, columns = p.mask_strides.key ? p.keys : 1;
  p.mask_cells = launcher.Scratch<unsigned char>(problem, "mask_cells");
  p.mask_cell_rows = CeilDiv(rows, kMaskCell);
  p.mask_cell_columns = CeilDiv(columns, kMaskCell);
  const int64_t planes = problem.mask_layout.elements / p.mask_strides.plane;
  launcher.Launch({"plan", "summarise_mask"}, planes * p.mask_cell_rows * p.mask_cell_columns, 0, p);
}

Params PlanOperands(const Launcher& launcher, const Problem& problem) {
  Params p = Describe(problem);
  if (!launcher.HasProgram("plan")) return p;
  if (p.query_segments) PlanSegments(launcher, problem, p);
  if (p.mask) PlanMask(launcher, problem, p);
  return p;
}

}  // namespace

Params Plan(const Launcher& launcher, const ForwardProblem& problem) {
  Params p = PlanOperands(launcher, problem);
  p.out = problem.out;
  p.lse = problem.lse;
  p.row_max = problem.row_max;
  return p;
}

Params Plan(const Launcher& launcher, const BackwardProblem& problem) {
  Params p = PlanOperands(launcher, problem);
  p.out = const_cast<void*>(problem.out);
  p.lse = const_cast<float*>(problem.lse);
  p.row_max = const_cast<float*>(problem.row_max);
  p.d_out = problem.d_out;
  p.d_lse = problem.d_lse;
  p.d_query = problem.d_query;
  p.d_key = problem.d_key;
  p.d_value = problem.d_value;
  p.d_bias = static_cast<float*>(problem.d_bias);
  p.d_sinks = problem.d_sinks;
  p.d_scales = problem.d_scales;
  p.stat_lse = launcher.Scratch<float>(problem, "stat_lse");
  p.stat_delta = launcher.Scratch<float>(problem, "stat_delta");
  p.stat_max = launcher.Scratch<float>(problem, "stat_max");
  p.stat_d_scale = launcher.Scratch<float>(problem, "stat_d_scale");
  p.padded_queries = CeilDiv(p.queries, kStatsPadding) * kStatsPadding;
  return p;
}

void PrepareRows(const Launcher& launcher, const Params& p, float* accumulator, int floats_per_row) {
  const int64_t blocks = int64_t{p.batch} * p.heads * (p.padded_queries / kStatsPadding);
  launcher.Launch({"rows", "prepare_rows"}, blocks, 0, p, accumulator, floats_per_row);
}

void SumHeads(const Launcher& launcher, const Params& p) {
  if (p.d_sinks || p.d_scales) launcher.Launch({"rows", "sum_heads"}, int64_t{p.batch} * p.heads, 0, p);
}

}  // namespace jaxflash::cuda
