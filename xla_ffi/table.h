// Generated from jaxflash/core/spec.py by `python -m jaxflash.backends.ffi`. Do not edit.
// Arrays are dense and row-major, with the batch axes flattened into one. An absent array is null.
// clang-format off
#pragma once

namespace jaxflash {

inline constexpr long long kTableDigest = 0x75f9854bce8c033;
inline constexpr int kMaxOffset = 536870912;
inline constexpr int kMaxWindow = 1073741824;
inline constexpr int kMaxTail = 16;

struct StaticOptions {
  float scale;
  int left;
  int right;
  int offset;
  float softcap;
  unsigned dropout_threshold;
  float keep_scale;
  bool reproducible;
  bool batch_invariant;
  int page_size;
  bool latent;
};

struct OperandArrays {
  const void* query;  // [*B T N D]
  const void* key;  // [*B S K D]
  const void* value;  // [*B S K Dv]
  const void* bias;  // [*b n t s]
  const unsigned char* mask;  // [*b n t s]
  const float* sinks;  // [*B N]
  const float* alibi_slopes;  // [*B N]
  const float* scales;  // [*B N]
  const unsigned* dropout_seeds;  // [*B N 4]
  const int* query_lengths;  // [*B]
  const int* key_lengths;  // [*B]
  const int* offsets;  // [*B t]
  const int* left_sides;  // [*B]
  const int* right_sides;  // [*B]
  const int* query_segments;  // [*B T]
  const int* key_segments;  // [*B S]
  const int* page_table;  // [*B M]
  const int* layer;  // [*B]
  const int* query_starts;  // [*B Q]
  const int* token_spans;  // [*B T 2]
  const unsigned char* draft_mask;  // [*B T W]
  const int* query_positions;  // [*B T]
  const float* key_head_scales;  // [*B K]
  const float* value_head_scales;  // [*B K]
  const float* key_row_scales;  // [*B S K 1]
  const float* value_row_scales;  // [*B S K 1]
  const float* query_head_scales;  // [*B N]
  const float* query_row_scales;  // [*B T N 1]
  const void* captured[kMaxTail];  // [*b n m]
};

struct OutputArrays {
  void* out;  // [*B T N Dv]
  float* lse;  // [*B T N]
  float* row_max;  // [*B T N]
  float* max_logit;  // [*B T N]
};

struct CotangentArrays {
  const void* d_out;  // [*B T N Dv]
  const float* d_lse;  // [*B T N]
};

struct GradientArrays {
  void* d_query;  // [*B T N D]
  void* d_key;  // [*B S K D]
  void* d_value;  // [*B S K Dv]
  float* d_bias;  // [*b n t s]
  float* d_sinks;  // [*B N]
  float* d_scales;  // [*B N]
  float* d_captured[kMaxTail];  // [*b n m]
};

struct TangentArrays {
  const void* t_query;  // [*B T N D]
  const void* t_key;  // [*B S K D]
  const void* t_value;  // [*B S K Dv]
  const void* t_bias;  // [*b n t s]
  const float* t_sinks;  // [*B N]
  const float* t_scales;  // [*B N]
  const void* t_captured[kMaxTail];  // [*b n m]
  void* t_out;  // [*B T N Dv]
  float* t_lse;  // [*B T N]
};

// How the arrays that broadcast lie in memory, for the host.
template <typename T>
struct Layouts {
  T bias_layout;  // [*b n t s]
  T mask_layout;  // [*b n t s]
  T captured_layout[kMaxTail];  // [*b n m]
};

// How the arrays that broadcast lie in memory, for CUDA kernels.
template <typename T>
struct KernelLayouts {
  T bias_strides;  // [*b n t s]
  T mask_strides;  // [*b n t s]
  T captured_strides[kMaxTail];  // [*b n m]
};

#ifndef __CUDACC_RTC__

namespace slot {
enum : int {
  query = 0,
  key = 1,
  value = 2,
  bias = 3,
  mask = 4,
  sinks = 5,
  alibi_slopes = 6,
  scales = 7,
  dropout_seeds = 8,
  query_lengths = 9,
  key_lengths = 10,
  offsets = 11,
  left_sides = 12,
  right_sides = 13,
  query_segments = 14,
  key_segments = 15,
  page_table = 16,
  layer = 17,
  query_starts = 18,
  token_spans = 19,
  draft_mask = 20,
  query_positions = 21,
  key_head_scales = 22,
  value_head_scales = 23,
  key_row_scales = 24,
  value_row_scales = 25,
  query_head_scales = 26,
  query_row_scales = 27,
  captured = 28,
  out = 44,
  lse = 45,
  row_max = 46,
  max_logit = 47,
  d_out = 48,
  d_lse = 49,
  d_query = 50,
  d_key = 51,
  d_value = 52,
  d_bias = 53,
  d_sinks = 54,
  d_scales = 55,
  d_captured = 56,
  t_query = 72,
  t_key = 73,
  t_value = 74,
  t_bias = 75,
  t_sinks = 76,
  t_scales = 77,
  t_captured = 78,
  t_out = 94,
  t_lse = 95,
  scratch = 96,
};
}

template <typename Visit>
void ForEach(StaticOptions& group, Visit visit) {
  visit(group.scale, "scale");
  visit(group.left, "left");
  visit(group.right, "right");
  visit(group.offset, "offset");
  visit(group.softcap, "softcap");
  visit(group.dropout_threshold, "dropout_threshold");
  visit(group.keep_scale, "keep_scale");
  visit(group.reproducible, "reproducible");
  visit(group.batch_invariant, "batch_invariant");
  visit(group.page_size, "page_size");
  visit(group.latent, "latent");
}

template <typename Visit>
void ForEach(OperandArrays& group, Visit visit) {
  visit(group.query, slot::query);
  visit(group.key, slot::key);
  visit(group.value, slot::value);
  visit(group.bias, slot::bias);
  visit(group.mask, slot::mask);
  visit(group.sinks, slot::sinks);
  visit(group.alibi_slopes, slot::alibi_slopes);
  visit(group.scales, slot::scales);
  visit(group.dropout_seeds, slot::dropout_seeds);
  visit(group.query_lengths, slot::query_lengths);
  visit(group.key_lengths, slot::key_lengths);
  visit(group.offsets, slot::offsets);
  visit(group.left_sides, slot::left_sides);
  visit(group.right_sides, slot::right_sides);
  visit(group.query_segments, slot::query_segments);
  visit(group.key_segments, slot::key_segments);
  visit(group.page_table, slot::page_table);
  visit(group.layer, slot::layer);
  visit(group.query_starts, slot::query_starts);
  visit(group.token_spans, slot::token_spans);
  visit(group.draft_mask, slot::draft_mask);
  visit(group.query_positions, slot::query_positions);
  visit(group.key_head_scales, slot::key_head_scales);
  visit(group.value_head_scales, slot::value_head_scales);
  visit(group.key_row_scales, slot::key_row_scales);
  visit(group.value_row_scales, slot::value_row_scales);
  visit(group.query_head_scales, slot::query_head_scales);
  visit(group.query_row_scales, slot::query_row_scales);
  for (int i = 0; i < kMaxTail; ++i) visit(group.captured[i], slot::captured + i);
}

template <typename Visit>
void ForEach(OutputArrays& group, Visit visit) {
  visit(group.out, slot::out);
  visit(group.lse, slot::lse);
  visit(group.row_max, slot::row_max);
  visit(group.max_logit, slot::max_logit);
}

template <typename Visit>
void ForEach(CotangentArrays& group, Visit visit) {
  visit(group.d_out, slot::d_out);
  visit(group.d_lse, slot::d_lse);
}

template <typename Visit>
void ForEach(GradientArrays& group, Visit visit) {
  visit(group.d_query, slot::d_query);
  visit(group.d_key, slot::d_key);
  visit(group.d_value, slot::d_value);
  visit(group.d_bias, slot::d_bias);
  visit(group.d_sinks, slot::d_sinks);
  visit(group.d_scales, slot::d_scales);
  for (int i = 0; i < kMaxTail; ++i) visit(group.d_captured[i], slot::d_captured + i);
}

template <typename Visit>
void ForEach(TangentArrays& group, Visit visit) {
  visit(group.t_query, slot::t_query);
  visit(group.t_key, slot::t_key);
  visit(group.t_value, slot::t_value);
  visit(group.t_bias, slot::t_bias);
  visit(group.t_sinks, slot::t_sinks);
  visit(group.t_scales, slot::t_scales);
  for (int i = 0; i < kMaxTail; ++i) visit(group.t_captured[i], slot::t_captured + i);
  visit(group.t_out, slot::t_out);
  visit(group.t_lse, slot::t_lse);
}

// The last argument counts the axes after the heads.
template <typename T, typename Visit>
void ForEachLayout(Layouts<T>& group, Visit visit) {
  visit(group.bias_layout, slot::bias, 2);
  visit(group.mask_layout, slot::mask, 2);
  for (int i = 0; i < kMaxTail; ++i) visit(group.captured_layout[i], slot::captured + i, 1);
}

template <typename From, typename To, typename Convert>
void ConvertLayouts(const Layouts<From>& from, KernelLayouts<To>& to, Convert convert) {
  to.bias_strides = convert(from.bias_layout);
  to.mask_strides = convert(from.mask_layout);
  for (int i = 0; i < kMaxTail; ++i) to.captured_strides[i] = convert(from.captured_layout[i]);
}

#endif

}  // namespace jaxflash
