// aclnnFlashAttentionScore and aclnnFlashAttentionScoreGrad, without dropout, prefixes and the layout SBH.
#include "arithmetic.h"

namespace {

using Tensor = const aclTensor*;

constexpr char kForward[] = "aclnnFlashAttentionScore", kBackward[] = "aclnnFlashAttentionScoreGrad";
constexpr int64_t kLanes = 8;

int64_t KeyHeads(const aclTensor& query, const aclTensor& key, const std::string& layout, int64_t heads) {
  REQUIRE((layout == "BSH" || layout == "BSND" || layout == "BNSD") && heads > 0);
  REQUIRE(query.shape.size() == layout.size() && key.shape.size() == layout.size());
  return layout == "BSH" ? key.shape[2] * heads / query.shape[2] : key.shape[layout == "BSND" ? 2 : 1];
}

struct Score {
  aclTensor query, key, value, pse, row_max, row_sum, out;
  Sparsity sparsity;
  int64_t heads, inner_precise;
  double scale;
  std::string layout;

  int64_t kv_heads = KeyHeads(query, key, layout, heads);
  Axes q{query, layout, heads}, k{key, layout, kv_heads}, v{value, layout, kv_heads}, o{out, layout, heads};

  void Check() const;
  void Forward() const;
  void Backward(const aclTensor& d_out, const aclTensor& d_query, const aclTensor& d_key,
                const aclTensor& d_value) const;

  // Calls `visit(entry, head, i, statistics, scores)`, where `statistics` indexes the row's first lane.
  template <typename Visit>
  void ForEachRow(const Numbers& queries, const Numbers& keys, Visit visit) const {
    const Numbers shifts = Read(pse);
    const char* hidden = sparsity.Load();
    for (int64_t row = 0; row < q.batch * heads * q.tokens; ++row) {
      const int64_t entry = row / q.tokens / heads, head = row / q.tokens % heads, i = row % q.tokens;
      const char* hidden_row = hidden ? hidden + RowStart(sparsity.mask.shape, entry, head, i) : nullptr;
      Numbers scores(k.tokens, kHiddenScore);
      for (int64_t j = 0; j < k.tokens; ++j) {
        if (sparsity.Hides(hidden_row, i, j, k.tokens - q.tokens)) continue;
        scores[j] = Dot(&queries[q.At(entry, i, head)], &keys[k.At(entry, j, KeyHead(head))], q.size);
        if (pse.address) scores[j] += shifts[RowStart(pse.shape, entry, head, i) + j];
        scores[j] *= scale;
      }
      visit(entry, head, i, row * kLanes, scores);
    }
  }

  int64_t KeyHead(int64_t head) const { return head / (heads / kv_heads); }
};

void Score::Check() const {
  REQUIRE(IsChip("Ascend910B") || IsChip("Ascend910_93") || IsChip("Ascend950"));
  REQUIRE(OneOf(query.dtype, {kFloat16, kBf16, kFloat}));
  REQUIRE(key.dtype == query.dtype && value.dtype == query.dtype && out.dtype == query.dtype);
  REQUIRE(k.batch == q.batch && v.batch == q.batch && v.tokens == k.tokens && k.size == q.size && v.size <= k.size);
  REQUIRE(o.batch == q.batch && o.tokens == q.tokens && o.size == v.size && heads % kv_heads == 0);
  REQUIRE(q.batch <= 2 << 20 && heads <= 256 && std::max(q.tokens, k.tokens) <= 1 << 20 && q.size <= 768);
  REQUIRE(OneOf(inner_precise, {0, 1, 2}));
  for (const aclTensor* rows : {&row_max, &row_sum})
    REQUIRE(rows->dtype == kFloat && rows->shape == Shape({q.batch, heads, q.tokens, kLanes}));
  const auto has_shape = [](const aclTensor& tensor, std::initializer_list<Shape> shapes) {
    return !tensor.address || std::find(shapes.begin(), shapes.end(), tensor.shape) != shapes.end();
  };
  const int64_t b = q.batch, n = heads, t = q.tokens, s = k.tokens;
  REQUIRE(has_shape(pse, {{b, n, t, s}, {b, n, 1, s}, {1, n, t, s}}) && (!pse.address || pse.dtype == query.dtype));
  sparsity.Check();
  const auto& [mask, mode, pre_tokens, next_tokens] = sparsity;
  if (!mask.address) return;
  REQUIRE(OneOf(mask.dtype, {kBool, kUint8}));
  REQUIRE(sparsity.is_compressed() || has_shape(mask, {{b, n, t, s}, {b, 1, t, s}, {1, 1, t, s}, {t, s}}));
  if (mode == 0 || mode == 4) REQUIRE(pre_tokens > -t && next_tokens > -s);
}

void Score::Forward() const {
  const Numbers values = Read(value);
  const bool is_finite = AllFinite(values);
  Numbers outputs(out.size()), maxima(row_max.size()), sums(row_sum.size());
  const bool corrects = inner_precise == 2 || (sparsity.mode == 3 && q.tokens > k.tokens);
  ForEachRow(Read(query), Read(key), [&](int64_t entry, int64_t head, int64_t i, int64_t lane, const Numbers& scores) {
    const Softmax softmax(scores);
    const bool is_skipped = corrects && softmax.is_empty();
    std::fill_n(&maxima[lane], kLanes, is_skipped ? INFINITY : softmax.max);
    std::fill_n(&sums[lane], kLanes, softmax.sum);
    std::vector<double> row(v.size);
    for (int64_t j = 0; j < k.tokens && !is_skipped; ++j) {
      const double weight = softmax(scores[j]);
      if (weight != 0 || !is_finite) Accumulate(row.data(), weight, &values[v.At(entry, j, KeyHead(head))], v.size);
    }
    std::copy(row.begin(), row.end(), &outputs[o.At(entry, i, head)]);
  });
  Write(out, outputs);
  Write(row_max, maxima);
  Write(row_sum, sums);
}

void Score::Backward(const aclTensor& d_out, const aclTensor& d_query, const aclTensor& d_key,
                     const aclTensor& d_value) const {
  const Numbers queries = Read(query), keys = Read(key), values = Read(value), outputs = Read(out);
  const Numbers maxima = Read(row_max), sums = Read(row_sum), d_outputs = Read(d_out);
  std::vector<double> d_queries(queries.size()), d_keys(keys.size()), d_values(values.size());
  const bool is_finite = AllFinite(queries) && AllFinite(keys) && AllFinite(values);
  ForEachRow(queries, keys, [&](int64_t entry, int64_t head, int64_t i, int64_t lane, const Numbers& scores) {
    const int64_t query_at = q.At(entry, i, head);
    const float* d_row = &d_outputs[o.At(entry, i, head)];
    const double delta = Dot(d_row, &outputs[o.At(entry, i, head)], v.size);
    for (int64_t j = 0; j < k.tokens; ++j) {
      const int64_t key_at = k.At(entry, j, KeyHead(head)), value_at = v.At(entry, j, KeyHead(head));
      const double weight = Exp(double{scores[j]} - maxima[lane + j % kLanes]) / sums[lane + j % kLanes];
      if (weight == 0 && is_finite && std::isfinite(delta)) continue;
      const double d_score = scale * weight * (Dot(d_row, &values[value_at], v.size) - delta);
      Accumulate(&d_values[value_at], weight, d_row, v.size);
      Accumulate(&d_queries[query_at], d_score, &keys[key_at], q.size);
      Accumulate(&d_keys[key_at], d_score, &queries[query_at], q.size);
    }
  });
  Write(d_query, {d_queries.begin(), d_queries.end()});
  Write(d_key, {d_keys.begin(), d_keys.end()});
  Write(d_value, {d_values.begin(), d_values.end()});
}

Score Checked(Tensor query, Tensor key, Tensor value, Tensor pse, Tensor row_max, Tensor row_sum, Tensor out,
              const Sparsity& sparsity, int64_t heads, int64_t inner_precise, double scale, const char* layout) {
  const Score call{Required(query),
                   Required(key),
                   Required(value),
                   Resolve(pse),
                   Required(row_max),
                   Required(row_sum),
                   Required(out),
                   sparsity,
                   heads,
                   inner_precise,
                   scale,
                   layout};
  call.Check();
  return call;
}

aclTensor Like(Tensor tensor, const aclTensor& model) {
  const aclTensor resolved = Required(tensor);
  REQUIRE(resolved.shape == model.shape && resolved.dtype == model.dtype);
  return resolved;
}

}  // namespace

extern "C" {

int aclnnFlashAttentionScoreGetWorkspaceSize(Tensor query, Tensor key, Tensor value, Tensor pse, Tensor drop_mask,
                                             Tensor padding_mask, Tensor mask, const aclIntArray* prefix, double scale,
                                             double keep_probability, int64_t pre_tokens, int64_t next_tokens,
                                             int64_t heads, char* layout, int64_t inner_precise, int64_t sparse_mode,
                                             Tensor row_max, Tensor row_sum, Tensor softmax_out, Tensor out,
                                             uint64_t* workspace_bytes, aclOpExecutor** executor) {
  return Enter(__func__, [&] {
    REQUIRE(layout && !drop_mask && !padding_mask && !prefix && !softmax_out && keep_probability == 1);
    const Score call =
        Checked(query, key, value, pse, row_max, row_sum, out, {Resolve(mask), sparse_mode, pre_tokens, next_tokens},
                heads, inner_precise, scale, layout);
    Plan(
        kForward, call.sparsity.Describe(kForward),
        {call.query, call.key, call.value, call.pse, call.sparsity.mask, call.row_max, call.row_sum, call.out},
        [call] { call.Forward(); }, workspace_bytes, executor);
  });
}

int aclnnFlashAttentionScoreGradGetWorkspaceSize(Tensor query, Tensor key, Tensor value, Tensor d_out, Tensor pse,
                                                 Tensor drop_mask, Tensor padding_mask, Tensor mask, Tensor row_max,
                                                 Tensor row_sum, Tensor softmax_in, Tensor out,
                                                 const aclIntArray* prefix, double scale, double keep_probability,
                                                 int64_t pre_tokens, int64_t next_tokens, int64_t heads, char* layout,
                                                 int64_t inner_precise, int64_t sparse_mode, Tensor d_query,
                                                 Tensor d_key, Tensor d_value, Tensor d_pse, uint64_t* workspace_bytes,
                                                 aclOpExecutor** executor) {
  return Enter(__func__, [&] {
    REQUIRE(layout && !drop_mask && !padding_mask && !prefix && !softmax_in && !d_pse && keep_probability == 1);
    const Score call =
        Checked(query, key, value, pse, row_max, row_sum, out, {Resolve(mask), sparse_mode, pre_tokens, next_tokens},
                heads, inner_precise, scale, layout);
    const aclTensor dy = Like(d_out, call.out), dq = Like(d_query, call.query);
    const aclTensor dk = Like(d_key, call.key), dv = Like(d_value, call.value);
    Plan(
        kBackward, call.sparsity.Describe(kBackward),
        {call.query, call.key, call.value, call.pse, call.sparsity.mask, call.row_max, call.row_sum, call.out, dy, dq,
         dk, dv},
        [=] { call.Backward(dy, dq, dk, dv); }, workspace_bytes, executor);
  });
}

int aclnnFlashAttentionScore(void* workspace, uint64_t bytes, aclOpExecutor* executor, void* stream) {
  return Launch(kForward, workspace, bytes, executor, stream);
}

int aclnnFlashAttentionScoreGrad(void* workspace, uint64_t bytes, aclOpExecutor* executor, void* stream) {
  return Launch(kBackward, workspace, bytes, executor, stream);
}

}  // extern "C"
