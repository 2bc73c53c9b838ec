// aclnnPromptFlashAttentionV3.
#include "arithmetic.h"

namespace {

constexpr char kName[] = "aclnnPromptFlashAttentionV3";

// The inference cards hide a key by adding this to its score, and know an empty row by a maximum of exactly this.
constexpr float kPenalty = -10000;

struct Prompt {
  aclTensor query, key, value, pse, deq_scale1, quant_scale1, deq_scale2, quant_scale2, quant_offset2, out;
  Sparsity sparsity;
  Shape query_lengths, key_lengths;
  int64_t heads, kv_heads, inner_precise;
  double scale;
  std::string layout;

  std::string input_layout = layout == "BNSD_BSND" ? "BNSD" : layout;
  Axes q{query, input_layout, heads}, k{key, input_layout, kv_heads}, v{value, input_layout, kv_heads};
  Axes o{out, layout == "BNSD_BSND" ? "BSND" : layout, heads};

  std::vector<Sequence> Sequences() const;
  void Check() const;
  void CheckProduct() const;
  void CheckQuantisation() const;
  void Run() const;
};

std::vector<Sequence> Prompt::Sequences() const {
  if (layout == "TND") return PackedSequences(query_lengths, key_lengths, q.tokens, k.tokens);
  const auto length = [&](const Shape& lengths, int64_t entry, int64_t whole) {
    REQUIRE(lengths.size() <= 1 || std::ssize(lengths) >= q.batch);
    const int64_t given = lengths.empty() ? whole : lengths[lengths.size() == 1 ? 0 : entry];
    REQUIRE(0 <= given && given <= whole);
    return given;
  };
  std::vector<Sequence> sequences;
  for (int64_t entry = 0; entry < q.batch; ++entry)
    sequences.push_back({entry, 0, length(query_lengths, entry, q.tokens), 0, length(key_lengths, entry, k.tokens)});
  return sequences;
}

void Prompt::Check() const {
  REQUIRE(OneOf(query.dtype, {kFloat16, kBf16, kInt8}) && key.dtype == query.dtype && value.dtype == query.dtype);
  REQUIRE(heads % kv_heads == 0 && heads / kv_heads <= 64);
  REQUIRE(heads <= 256 && q.size <= 512 && 0 <= inner_precise && inner_precise <= 3);
  REQUIRE(k.batch == q.batch && k.size == q.size && v.batch == k.batch && v.tokens == k.tokens);
  REQUIRE(o.batch == q.batch && o.tokens == q.tokens && o.size == v.size && (layout == "TND" || v.size == q.size));
  const auto covers = [&](const Shape& shape) { return shape.end()[-2] >= q.tokens && shape.back() >= k.tokens; };
  if (pse.address) {
    REQUIRE(pse.dtype == (query.dtype == kBf16 ? kBf16 : kFloat16) && pse.shape.size() == 4);
    REQUIRE(OneOf(pse.shape[0], {1, q.batch}) && pse.shape[1] == heads && covers(pse.shape));
  }
  sparsity.Check();
  if (const Shape& shape = sparsity.mask.shape; sparsity.mask.address) {
    REQUIRE(OneOf(sparsity.mask.dtype, {kBool, kInt8, kUint8}) && OneOf(shape.size(), {2, 3, 4}));
    REQUIRE(sparsity.is_compressed() || covers(shape));
    REQUIRE((shape.size() < 3 || OneOf(shape[0], {1, q.batch})) && (shape.size() < 4 || shape[1] == 1));
  }
  CheckProduct();
  CheckQuantisation();
}

void Prompt::CheckProduct() const {
  const int64_t tokens = std::max(q.tokens, k.tokens);
  const bool has_mask = sparsity.mask.address;
  if (IsChip("Ascend310P")) {
    REQUIRE(layout != "TND" && q.batch <= 128 && tokens <= 65535);
    REQUIRE(query.dtype == kFloat16 && out.dtype == kFloat16 && !pse.address && sparsity.mode == 0);
    REQUIRE(!has_mask || (sparsity.mask.dtype == kBool && q.tokens == k.tokens && q.tokens % 128 == 0));
    REQUIRE(sparsity.pre_tokens == kUnlimited && OneOf(sparsity.next_tokens, {0, kUnlimited}));
    return;
  }
  REQUIRE(IsA2OrA3());
  const bool is_aligned = query.dtype == kInt8 ? q.size % 32 == 0 : 2 * q.size % 16 == 0;
  REQUIRE(q.batch <= (is_aligned ? 65536 : 128) && tokens <= 20971520);
  if (layout == "BSH" || layout == "BSND") REQUIRE(heads * q.size < 65535);
  if (layout != "TND") return;
  REQUIRE(tokens <= 65536 && OneOf(heads, {8, 16, 32, 64, 128}) && kv_heads == heads);
  REQUIRE(q.size == 192 && OneOf(v.size, {128, 192}) && query.dtype == kBf16 && out.dtype == kBf16 && !pse.address);
  REQUIRE(sparsity.mode == (has_mask ? 3 : 0));
  for (const Sequence& s : Sequences()) REQUIRE(sparsity.mode == 0 || s.queries < s.keys);
}

void Prompt::CheckQuantisation() const {
  const std::vector<Sequence> sequences = Sequences();
  for (const aclTensor* factor : {&deq_scale1, &quant_scale1, &deq_scale2}) {
    REQUIRE((query.dtype == kInt8) == (factor->address != nullptr));
    if (!factor->address) continue;
    REQUIRE(factor->shape == Shape{1} &&
            (factor->dtype == kFloat || (factor->dtype == kUint64 && factor != &quant_scale1)));
  }
  if (out.dtype != kInt8) {
    REQUIRE(out.dtype == (query.dtype == kInt8 ? kFloat16 : query.dtype) && !quant_scale2.address &&
            !quant_offset2.address);
    return;
  }
  REQUIRE(quant_scale2.address &&
          (quant_scale2.dtype == kFloat || (quant_scale2.dtype == kBf16 && query.dtype == kBf16)));
  REQUIRE(quant_scale2.size() == 1 || (quant_scale2.size() == heads * q.size && q.size % 32 == 0));
  const auto& [mask, mode, pre_tokens, next_tokens] = sparsity;
  REQUIRE(mode != 4 || (pre_tokens >= 0 && next_tokens >= 0));
  if (!quant_offset2.address) return;
  REQUIRE(quant_offset2.dtype == quant_scale2.dtype && quant_offset2.shape == quant_scale2.shape);
  for (const Sequence& s : sequences) {
    if (mode == 0 && mask.address) REQUIRE(s.queries - s.keys - pre_tokens <= 0 && next_tokens >= 0);
    if (mode == 3) REQUIRE(s.keys - s.queries >= 0);
    if (mode == 4) REQUIRE(next_tokens + s.keys - s.queries >= 0);
  }
}

void Prompt::Run() const {
  const Numbers queries = Read(query), keys = Read(key), values = Read(value), shifts = Read(pse);
  const Numbers out_scales = Read(quant_scale2), out_offsets = Read(quant_offset2);
  const bool is_int8 = query.dtype == kInt8, is_finite = AllFinite(values), is_card = IsChip("Ascend310P");
  const double score_factor = scale * (is_int8 ? Read(deq_scale1)[0] : 1);
  const double weight_factor = is_int8 ? Read(quant_scale1)[0] : 1, sum_factor = is_int8 ? Read(deq_scale2)[0] : 1;
  const char* hidden = sparsity.Load();
  Numbers outputs(out.size(), NAN);

  for (const Sequence& s : Sequences()) {
    const bool corrects = inner_precise & 2 || (sparsity.mode == 3 && s.queries > s.keys);
    for (int64_t head = 0; head < heads && s.keys > 0; ++head) {
      const int64_t kv_head = head / (heads / kv_heads);
      for (int64_t i = 0; i < s.queries; ++i) {
        const float* row = &queries[q.At(s.entry, s.first_query + i, head)];
        const char* hidden_row = hidden ? hidden + RowStart(sparsity.mask.shape, s.entry, head, i) : nullptr;
        Numbers scores(s.keys, kHiddenScore);
        for (int64_t j = 0; j < s.keys; ++j) {
          const bool is_hidden = sparsity.Hides(hidden_row, i, j, s.keys - s.queries);
          if (is_hidden && !is_card) continue;
          scores[j] = score_factor * Dot(row, &keys[k.At(s.entry, s.first_key + j, kv_head)], q.size);
          if (is_hidden) scores[j] += kPenalty;
          if (pse.address) scores[j] += shifts[RowStart(pse.shape, s.entry, head, i) + j];
        }
        const Softmax softmax(scores);
        const bool is_empty = is_card ? softmax.max == kPenalty : softmax.is_empty();
        std::vector<double> sums(v.size);
        for (int64_t j = 0; j < s.keys && !(corrects && is_empty); ++j) {
          const double weight = is_int8 ? ToInt8(softmax(scores[j]) * weight_factor) : softmax(scores[j]);
          if (weight == 0 && is_finite) continue;
          Accumulate(sums.data(), weight, &values[v.At(s.entry, s.first_key + j, kv_head)], v.size);
        }
        for (int64_t d = 0; d < v.size; ++d) {
          float& result = outputs[o.At(s.entry, s.first_query + i, head) + d] = sums[d] * sum_factor;
          if (!out_scales.empty()) result *= out_scales[(head * v.size + d) % out_scales.size()];
          if (!out_offsets.empty()) result += out_offsets[(head * v.size + d) % out_offsets.size()];
        }
      }
    }
  }
  Write(out, outputs);
}

}  // namespace

using Tensor = const aclTensor*;

extern "C" int aclnnPromptFlashAttentionV3GetWorkspaceSize(
    Tensor query, Tensor key, Tensor value, Tensor pse, Tensor mask, const aclIntArray* query_lengths,
    const aclIntArray* key_lengths, Tensor deq_scale1, Tensor quant_scale1, Tensor deq_scale2, Tensor quant_scale2,
    Tensor quant_offset2, int64_t heads, double scale, int64_t pre_tokens, int64_t next_tokens, char* layout,
    int64_t kv_heads, int64_t sparse_mode, int64_t inner_precise, Tensor out, uint64_t* workspace_bytes,
    aclOpExecutor** executor) {
  return Enter(__func__, [&] {
    const std::string name = layout ? layout : "";
    REQUIRE(name == "BSH" || name == "BSND" || name == "BNSD" || name == "BNSD_BSND" || name == "TND");
    REQUIRE(kv_heads == 0 || !IsChip("Ascend310P"));
    const Prompt call{Required(query),
                      Required(key),
                      Required(value),
                      Resolve(pse),
                      Resolve(deq_scale1),
                      Resolve(quant_scale1),
                      Resolve(deq_scale2),
                      Resolve(quant_scale2),
                      Resolve(quant_offset2),
                      Required(out),
                      {Resolve(mask), sparse_mode, pre_tokens, next_tokens},
                      Resolve(query_lengths),
                      Resolve(key_lengths),
                      heads,
                      kv_heads ? kv_heads : heads,
                      inner_precise,
                      scale,
                      name};
    call.Check();
    Plan(
        kName, call.sparsity.Describe(), {call.query, call.key, call.value, call.pse, call.sparsity.mask, call.out},
        [call] { call.Run(); }, workspace_bytes, executor);
  });
}

extern "C" SECOND_PHASE(aclnnPromptFlashAttentionV3)
