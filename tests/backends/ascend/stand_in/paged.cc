// aclnnFusedInferAttentionScoreV2, for a query in layout BSND over a paged cache that is not quantised.
#include "arithmetic.h"

namespace {

constexpr char kName[] = "aclnnFusedInferAttentionScoreV2";

struct Paged {
  aclTensor query, key, value, table, out, lse;
  Sparsity sparsity;
  Shape query_lengths, key_lengths;
  int64_t heads, kv_heads, page_size, inner_precise;
  double scale;

  Axes q{query, "BSND", heads}, pool{key, "BSH", kv_heads};
  bool is_decoding = q.tokens == 1;  // It has a kernel of its own, which ignores sparse modes and the queries' lengths.

  void Check() const;
  void Run() const;
};

void Paged::Check() const {
  REQUIRE(IsA2OrA3() && OneOf(query.dtype, {kFloat16, kBf16}) && 0 <= inner_precise && inner_precise <= 3);
  REQUIRE(key.dtype == query.dtype && value.dtype == query.dtype && out.dtype == query.dtype);
  REQUIRE(value.shape == key.shape && out.shape == query.shape && pool.size == q.size && pool.tokens == page_size);
  REQUIRE(q.batch <= 65536 && heads <= 256 && heads % kv_heads == 0 && heads / kv_heads <= 64);
  REQUIRE(q.size <= 512 && (is_decoding || q.size % 16 == 0) && kv_heads * q.size <= 65535);
  REQUIRE(page_size <= 512 && page_size % (is_decoding ? 16 : 128) == 0);
  REQUIRE(table.dtype == kInt32 && table.shape.size() == 2 && table.shape[0] == q.batch);
  REQUIRE(!lse.address || (lse.dtype == kFloat && lse.shape == Shape({q.batch, heads, q.tokens, 1})));
  REQUIRE(std::ssize(key_lengths) == q.batch && (query_lengths.empty() || std::ssize(query_lengths) == q.batch));
  int64_t pages = 0;
  for (const int64_t length : query_lengths) REQUIRE(0 <= length && length <= q.tokens);
  for (const int64_t length : key_lengths) {
    REQUIRE(0 <= length && length <= table.shape[1] * page_size);
    pages += (length + page_size - 1) / page_size;
  }
  REQUIRE(pages <= pool.batch);
  if (!is_decoding) sparsity.Check();
  if (const aclTensor& mask = sparsity.mask; mask.address && (is_decoding || !sparsity.is_compressed()))
    REQUIRE(mask.dtype == kBool && mask.shape == Shape({q.batch, 1, q.tokens, table.shape[1] * page_size}));
}

void Paged::Run() const {
  const Numbers queries = Read(query), keys = Read(key), values = Read(value);
  const auto* page_numbers = reinterpret_cast<const int32_t*>(Storage(table));
  const Sparsity applied = is_decoding ? Sparsity{sparsity.mask, 1, 0, 0} : sparsity;
  const char* hidden = applied.Load();
  Numbers outputs(out.size(), NAN), logs(q.batch * heads * q.tokens, NAN);
  for (int64_t row = 0; row < std::ssize(logs); ++row) {
    const int64_t entry = row / q.tokens / heads, head = row / q.tokens % heads, i = row % q.tokens;
    const int64_t query_count = is_decoding || query_lengths.empty() ? q.tokens : query_lengths[entry];
    const int64_t key_count = key_lengths[entry];
    if (i >= query_count) continue;
    const auto place = [&](int64_t j) {
      const int64_t page = page_numbers[entry * table.shape[1] + j / page_size];
      REQUIRE(0 <= page && page < pool.batch);  // The real operator would read whatever lies there.
      return pool.At(page, j % page_size, head / (heads / kv_heads));
    };
    const char* hidden_row = hidden ? hidden + RowStart(applied.mask.shape, entry, head, i) : nullptr;
    Numbers scores(key_count, kHiddenScore);
    for (int64_t j = 0; j < key_count; ++j)
      if (!applied.Hides(hidden_row, i, j, key_count - query_count))
        scores[j] = scale * Dot(&queries[q.At(entry, i, head)], &keys[place(j)], q.size);
    const Softmax softmax(scores);
    logs[row] = softmax.is_empty() ? INFINITY : softmax.max + std::log(softmax.sum);
    if (softmax.is_empty()) continue;
    std::vector<double> sums(q.size);
    for (int64_t j = 0; j < key_count; ++j) Accumulate(sums.data(), softmax(scores[j]), &values[place(j)], q.size);
    std::copy(sums.begin(), sums.end(), &outputs[q.At(entry, i, head)]);
  }
  Write(out, outputs);
  if (lse.address) Write(lse, logs);
}

}  // namespace

using Tensor = const aclTensor*;

extern "C" {

int aclnnFusedInferAttentionScoreV2GetWorkspaceSize(
    Tensor query, const aclTensorList* key, const aclTensorList* value, Tensor pse, Tensor mask,
    const aclIntArray* query_lengths, const aclIntArray* key_lengths, Tensor deq_scale1, Tensor quant_scale1,
    Tensor deq_scale2, Tensor quant_scale2, Tensor quant_offset2, Tensor antiquant_scale, Tensor antiquant_offset,
    Tensor table, Tensor query_padding, Tensor key_padding, Tensor key_scale, Tensor key_offset, Tensor value_scale,
    Tensor value_offset, Tensor key_prefix, Tensor value_prefix, const aclIntArray* prefix_length, int64_t heads,
    double scale, int64_t pre_tokens, int64_t next_tokens, char* layout, int64_t kv_heads, int64_t sparse_mode,
    int64_t inner_precise, int64_t page_size, int64_t antiquant_mode, bool gives_lse, int64_t key_mode,
    int64_t value_mode, Tensor out, Tensor lse, uint64_t* workspace_bytes, aclOpExecutor** executor) {
  return Enter(__func__, [&] {
    for (Tensor unused :
         {pse, deq_scale1, quant_scale1, deq_scale2, quant_scale2, quant_offset2, antiquant_scale, antiquant_offset,
          query_padding, key_padding, key_scale, key_offset, value_scale, value_offset, key_prefix, value_prefix})
      REQUIRE(!unused);
    REQUIRE(!prefix_length && !antiquant_mode && !key_mode && !value_mode && layout && layout == std::string("BSND"));
    const Paged call{Required(query),
                     Resolve(key),
                     Resolve(value),
                     Required(table),
                     Required(out),
                     gives_lse ? Required(lse) : aclTensor{},
                     {Resolve(mask), sparse_mode, pre_tokens, next_tokens},
                     Resolve(query_lengths),
                     Resolve(key_lengths),
                     heads,
                     kv_heads ? kv_heads : heads,
                     page_size,
                     inner_precise,
                     scale};
    call.Check();
    Plan(
        kName, call.sparsity.Describe(),
        {call.query, call.key, call.value, call.table, call.sparsity.mask, call.out, call.lse}, [call] { call.Run(); },
        workspace_bytes, executor);
  });
}

SECOND_PHASE(aclnnFusedInferAttentionScoreV2)

}  // extern "C"
