// The training pair's limits and arithmetic, and the versions that every release has.
#include "score.h"

#include "arithmetic.h"

namespace {

constexpr int64_t kLanes = 8;

enum PseType { kAfterScale, kBeforeScale, kAlibi };

int64_t KeyHeads(const aclTensor& query, const aclTensor& key, const std::string& layout, int64_t heads) {
  REQUIRE((layout == "BSH" || layout == "BSND" || layout == "BNSD" || layout == "TND") && heads > 0);
  REQUIRE(query.shape.size() == layout.size() && key.shape.size() == layout.size());
  return layout == "BSH" ? key.shape[2] * heads / query.shape[2] : key.shape[layout == "BSND" ? 2 : 1];
}

int64_t Start(IntArray array) {
  const Shape values = Resolve(array);
  REQUIRE(!array || (values.size() == 1 && values[0] >= 0));
  return array ? values[0] : 0;
}

// One query of one head, and where its data start.
struct Row {
  int64_t head, query_at, out_at, key_at, value_at;
  int64_t lane;  // in the maxima and sums
  int64_t bit;   // in the dropout mask
  Numbers scores;
};

struct Score {
  aclTensor query, key, value, pse, drop_mask, sinks, row_max, row_sum, out;
  Sparsity sparsity;
  Shape query_ends, key_ends;
  int64_t heads, inner_precise, pse_type, alibi_offset;
  double scale, keep_probability;
  std::string layout, statistics_layout;

  int64_t kv_heads = KeyHeads(query, key, layout, heads);
  Axes q{query, layout, heads}, k{key, layout, kv_heads}, v{value, layout, kv_heads}, o{out, layout, heads};
  bool is_packed = layout == "TND";
  int64_t key_step = k.At(0, 1, 0), value_step = v.At(0, 1, 0);

  std::vector<Sequence> Sequences() const;
  void Check(bool is_backward) const;
  void CheckPse() const;
  void CheckDropout() const;
  void CheckPacking() const;
  void ForEachRow(const Numbers& queries, const Numbers& keys, const std::function<void(const Row&)>& visit) const;
  void Forward() const;
  void Backward(const aclTensor& d_out, const aclTensor& d_query, const aclTensor& d_key,
                const aclTensor& d_value) const;

  const char* DropBits() const { return keep_probability < 1 ? Storage(drop_mask) : nullptr; }
  double Kept(const char* bits, int64_t bit) const {
    return bits ? (bits[bit / 8] >> bit % 8 & 1) / keep_probability : 1;
  }
};

std::vector<Sequence> Score::Sequences() const {
  if (is_packed) return PackedSequences(query_ends, key_ends, q.tokens, k.tokens);
  std::vector<Sequence> sequences;
  for (int64_t entry = 0; entry < q.batch; ++entry) sequences.push_back({entry, 0, q.tokens, 0, k.tokens});
  return sequences;
}

bool HasShape(const aclTensor& tensor, std::initializer_list<Shape> shapes) {
  return std::find(shapes.begin(), shapes.end(), tensor.shape) != shapes.end();
}

void Score::Check(bool is_backward) const {
  REQUIRE(IsA2OrA3() || IsChip("Ascend950"));
  REQUIRE(OneOf(query.dtype, {kFloat16, kBf16, kFloat}));
  REQUIRE(key.dtype == query.dtype && value.dtype == query.dtype && out.dtype == query.dtype);
  REQUIRE(k.batch == q.batch && v.batch == q.batch && v.tokens == k.tokens && k.size == q.size && v.size <= k.size);
  REQUIRE(o.batch == q.batch && o.tokens == q.tokens && o.size == v.size && heads % kv_heads == 0);
  REQUIRE(q.batch <= 2 << 20 && heads <= 256 && std::max(q.tokens, k.tokens) <= 1 << 20 && q.size <= 768);
  REQUIRE(OneOf(inner_precise, {0, 1, 2}));
  const int64_t b = q.batch, n = heads, t = q.tokens, s = k.tokens;
  for (const aclTensor* rows : {&row_max, &row_sum})
    REQUIRE(rows->dtype == kFloat && rows->shape == (is_packed ? Shape{t, n, kLanes} : Shape{b, n, t, kLanes}));
  if (sinks.address) REQUIRE(IsA2OrA3() && sinks.dtype == kFloat && sinks.shape == Shape{n});
  CheckPse();
  CheckDropout();
  sparsity.Check();
  if (is_packed) CheckPacking();
  const auto& [mask, mode, pre_tokens, next_tokens] = sparsity;
  if (!mask.address) return;
  REQUIRE(OneOf(mask.dtype, {kBool, kUint8}));
  REQUIRE(sparsity.is_compressed() || HasShape(mask, {{b, n, t, s}, {b, 1, t, s}, {1, 1, t, s}, {t, s}}));
  if (mode == 0 || mode == 4) REQUIRE(pre_tokens > -t && next_tokens > -s);
  if (mode == 4 && is_backward) REQUIRE(pre_tokens + next_tokens > 0);
}

void Score::CheckPse() const {
  REQUIRE(pse.address ? OneOf(pse_type, {kAfterScale, kBeforeScale, kAlibi}) : pse_type == kBeforeScale);
  if (!pse.address) return;
  const int64_t b = q.batch, n = heads, t = q.tokens, s = k.tokens;
  if (pse_type != kAlibi) {
    REQUIRE(!is_packed && pse.dtype == query.dtype && HasShape(pse, {{b, n, t, s}, {b, n, 1, s}, {1, n, t, s}}));
    return;
  }
  const std::vector<Sequence> sequences = Sequences();
  REQUIRE(pse.dtype == kFloat && HasShape(pse, {{n}, {std::ssize(sequences), n}}));
  for (const Sequence& sequence : sequences) REQUIRE(sequence.queries == sequence.keys && sequence.queries > 0);
}

// Nothing says that Ascend 950 reads the caller's bits, so here it takes none.
void Score::CheckDropout() const {
  REQUIRE(0 < keep_probability && keep_probability <= 1 && (drop_mask.address || keep_probability == 1));
  if (!drop_mask.address) return;
  int64_t bits = 0;
  for (const Sequence& sequence : Sequences()) bits += heads * sequence.queries * sequence.keys;
  REQUIRE(IsA2OrA3() && drop_mask.dtype == kUint8 && drop_mask.size() >= (bits + 127) / 128 * 16 + 32);
}

// Rows that see no key are refused.
void Score::CheckPacking() const {
  const auto& [mask, mode, pre_tokens, next_tokens] = sparsity;
  REQUIRE(query_ends.size() <= 2048 && (!mask.address || sparsity.is_compressed()));
  REQUIRE(statistics_layout == "" || statistics_layout == "same_as_input");
  for (const Sequence& sequence : Sequences()) {
    REQUIRE(sequence.queries == 0 || sequence.keys > 0);
    if (mode == 3) REQUIRE(sequence.queries <= sequence.keys);
    if (mode == 4) REQUIRE(pre_tokens >= 0 && sequence.queries - next_tokens <= sequence.keys);
  }
}

void Score::ForEachRow(const Numbers& queries, const Numbers& keys,
                       const std::function<void(const Row&)>& visit) const {
  const Numbers shifts = Read(pse);
  const char* hidden = sparsity.Load();
  int64_t number = 0, rows_before = 0, bit = 0;
  for (const auto& [entry, first_query, query_count, first_key, key_count] : Sequences()) {
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t key_head = head / (heads / kv_heads);
      for (int64_t i = 0; i < query_count; ++i, ++rows_before, bit += key_count) {
        // Whatever their shape says, the statistics lie in one [heads, queries] block for each sequence, by default.
        const int64_t place = statistics_layout.empty() ? rows_before : (first_query + i) * heads + head;
        Row row{head,
                q.At(entry, first_query + i, head),
                o.At(entry, first_query + i, head),
                k.At(entry, first_key, key_head),
                v.At(entry, first_key, key_head),
                place * kLanes,
                bit,
                Numbers(key_count, kHiddenScore)};
        const char* hidden_row = hidden ? hidden + RowStart(sparsity.mask.shape, entry, head, i) : nullptr;
        for (int64_t j = 0; j < key_count; ++j) {
          if (sparsity.Hides(hidden_row, i, j, key_count - query_count)) continue;
          float shift = 0;
          if (pse_type == kAlibi)
            shift = -shifts[(number * heads + head) % shifts.size()] * std::abs(i + alibi_offset - j);
          else if (pse.address)
            shift = shifts[RowStart(pse.shape, entry, head, i) + j];
          const float product = Dot(&queries[row.query_at], &keys[row.key_at + j * key_step], q.size);
          row.scores[j] = pse_type == kBeforeScale ? (product + shift) * scale : product * scale + shift;
        }
        visit(row);
      }
    }
    ++number;
  }
}

void Score::Forward() const {
  const Numbers values = Read(value), sink_logits = Read(sinks);
  const char* bits = DropBits();
  const bool is_finite = AllFinite(values);
  Numbers outputs(out.size(), NAN), maxima(row_max.size(), NAN), sums(row_sum.size(), NAN);
  const bool corrects = inner_precise == 2 || (sparsity.mode == 3 && !is_packed && q.tokens > k.tokens);
  ForEachRow(Read(query), Read(key), [&](const Row& row) {
    Softmax softmax(row.scores);
    const bool is_skipped = corrects && softmax.is_empty();
    if (sinks.address) softmax.Join(sink_logits[row.head]);
    std::fill_n(&maxima[row.lane], kLanes, is_skipped ? INFINITY : softmax.max);
    std::fill_n(&sums[row.lane], kLanes, softmax.sum);
    std::vector<double> result(v.size);
    for (int64_t j = 0; j < std::ssize(row.scores) && !is_skipped; ++j) {
      const double weight = softmax(row.scores[j]) * Kept(bits, row.bit + j);
      if (weight != 0 || !is_finite) Accumulate(result.data(), weight, &values[row.value_at + j * value_step], v.size);
    }
    std::copy(result.begin(), result.end(), &outputs[row.out_at]);
  });
  Write(out, outputs);
  Write(row_max, maxima);
  Write(row_sum, sums);
}

void Score::Backward(const aclTensor& d_out, const aclTensor& d_query, const aclTensor& d_key,
                     const aclTensor& d_value) const {
  const Numbers queries = Read(query), keys = Read(key), values = Read(value), outputs = Read(out);
  const Numbers maxima = Read(row_max), sums = Read(row_sum), d_outputs = Read(d_out);
  const char* bits = DropBits();
  std::vector<double> d_queries(queries.size()), d_keys(keys.size()), d_values(values.size());
  const bool is_finite = AllFinite(queries) && AllFinite(keys) && AllFinite(values);
  ForEachRow(queries, keys, [&](const Row& row) {
    const float* d_row = &d_outputs[row.out_at];
    const double delta = Dot(d_row, &outputs[row.out_at], v.size);
    for (int64_t j = 0; j < std::ssize(row.scores); ++j) {
      const int64_t key_at = row.key_at + j * key_step, value_at = row.value_at + j * value_step;
      const int64_t lane = row.lane + j % kLanes;
      const double weight = Exp(double{row.scores[j]} - maxima[lane]) / sums[lane], kept = Kept(bits, row.bit + j);
      if (weight == 0 && is_finite && std::isfinite(delta)) continue;
      const double d_score = scale * weight * (kept * Dot(d_row, &values[value_at], v.size) - delta);
      Accumulate(&d_values[value_at], weight * kept, d_row, v.size);
      Accumulate(&d_queries[row.query_at], d_score, &keys[key_at], q.size);
      Accumulate(&d_keys[key_at], d_score, &queries[row.query_at], q.size);
    }
  });
  if (is_packed) {  // Tokens beyond the totals are the caller's to zero.
    std::fill(d_queries.begin() + q.At(0, query_ends.back(), 0), d_queries.end(), NAN);
    std::fill(d_keys.begin() + k.At(0, key_ends.back(), 0), d_keys.end(), NAN);
    std::fill(d_values.begin() + v.At(0, key_ends.back(), 0), d_values.end(), NAN);
  }
  Write(d_query, {d_queries.begin(), d_queries.end()});
  Write(d_key, {d_keys.begin(), d_keys.end()});
  Write(d_value, {d_values.begin(), d_values.end()});
}

aclTensor Like(Tensor tensor, const aclTensor& model) {
  const aclTensor resolved = Required(tensor);
  REQUIRE(resolved.shape == model.shape && resolved.dtype == model.dtype);
  return resolved;
}

}  // namespace

int PlanScore(const char* function, const Inputs& inputs, const Scalars& scalars, const Results& results,
              const Gradients* gradients, const Additions& additions, uint64_t* workspace_bytes,
              aclOpExecutor** executor) {
  return Enter(function, [&] {
    const std::string phase = function, name = phase.substr(0, phase.find("GetWorkspaceSize"));
    REQUIRE(scalars.layout && additions.statistics_layout && !inputs.padding_mask && !inputs.prefix &&
            !results.softmax);
    const Score call{Required(inputs.query),
                     Required(inputs.key),
                     Required(inputs.value),
                     Resolve(inputs.pse),
                     Resolve(inputs.drop_mask),
                     Resolve(additions.sinks),
                     Required(results.row_max),
                     Required(results.row_sum),
                     Required(results.out),
                     {Resolve(inputs.mask), scalars.sparse_mode, scalars.pre_tokens, scalars.next_tokens},
                     Resolve(additions.query_ends),
                     Resolve(additions.key_ends),
                     scalars.heads,
                     scalars.inner_precise,
                     additions.pse_type,
                     Start(additions.query_start) - Start(additions.key_start),
                     scalars.scale,
                     scalars.keep_probability,
                     scalars.layout,
                     additions.statistics_layout};
    REQUIRE(call.is_packed == (additions.query_ends != nullptr));
    call.Check(gradients);
    std::vector<aclTensor> tensors{call.query, call.key,           call.value,   call.pse,     call.drop_mask,
                                   call.sinks, call.sparsity.mask, call.row_max, call.row_sum, call.out};
    std::function<void()> work = [call] { call.Forward(); };
    if (gradients) {
      REQUIRE(!gradients->d_pse);
      const aclTensor dy = Like(gradients->d_out, call.out), dq = Like(gradients->d_query, call.query);
      const aclTensor dk = Like(gradients->d_key, call.key), dv = Like(gradients->d_value, call.value);
      tensors.insert(tensors.end(), {dy, dq, dk, dv});
      work = [=] { call.Backward(dy, dq, dk, dv); };
    }
    Plan(name, call.sparsity.Describe(), tensors, work, workspace_bytes, executor);
  });
}

extern "C" {

int aclnnFlashAttentionScoreGetWorkspaceSize(FORWARD_INPUTS, IntArray prefix, SCALARS, FORWARD_RESULTS, PLAN_RESULTS) {
  PLAN_FORWARD();
}

int aclnnFlashAttentionScoreGradGetWorkspaceSize(BACKWARD_INPUTS, IntArray prefix, SCALARS, BACKWARD_RESULTS,
                                                 PLAN_RESULTS) {
  PLAN_BACKWARD();
}

int aclnnFlashAttentionVarLenScoreGetWorkspaceSize(FORWARD_INPUTS, IntArray prefix, IntArray q_ends, IntArray k_ends,
                                                   SCALARS, FORWARD_RESULTS, PLAN_RESULTS) {
  PLAN_FORWARD(.query_ends = q_ends, .key_ends = k_ends);
}

int aclnnFlashAttentionUnpaddingScoreGradGetWorkspaceSize(BACKWARD_INPUTS, IntArray prefix, IntArray q_ends,
                                                          IntArray k_ends, SCALARS, BACKWARD_RESULTS, PLAN_RESULTS) {
  PLAN_BACKWARD(.query_ends = q_ends, .key_ends = k_ends);
}

SECOND_PHASE(aclnnFlashAttentionScore)
SECOND_PHASE(aclnnFlashAttentionScoreGrad)
SECOND_PHASE(aclnnFlashAttentionVarLenScore)
SECOND_PHASE(aclnnFlashAttentionUnpaddingScoreGrad)

}  // extern "C"
