#include "operators.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <tuple>

#include "lengths.h"

namespace jaxflash::ascend {
namespace {

// Prefixes, quantisation of the cache, and reserved arguments.
constexpr std::nullptr_t kUnused = nullptr;

Slots Place(const OperatorCall& call, const std::vector<Array>& arrays, size_t count) {
  const size_t present = call.dtypes.size() - std::ranges::count(call.dtypes, kAbsent);
  if (call.dtypes.size() != count || present != arrays.size())
    throw std::invalid_argument("the arrays of the call are not those of " + call.name);
  Slots slots;
  auto next = arrays.begin();
  for (const int64_t dtype : call.dtypes) slots.push_back(dtype == kAbsent ? std::nullopt : std::optional(*next++));
  return slots;
}

// The same slots, with the arrays in `batched` cut down to one batch entry.
Slots OneEntry(Slots slots, int64_t entry, std::initializer_list<int> batched) {
  for (const int slot : batched) {
    if (!slots[slot]) continue;
    Integers& shape = slots[slot]->shape;
    shape[0] = 1;
    slots[slot]->offset = std::accumulate(shape.begin(), shape.end(), entry, std::multiplies());
  }
  return slots;
}

// The operators take lengths on the host.
Integers Fetch(const std::optional<Array>& traced, const Integers& otherwise = {}) {
  if (!traced) return otherwise;
  std::vector<int32_t> values(traced->memory->bytes() / sizeof(int32_t));
  traced->memory->ToHost(values.data());
  return {values.begin(), values.end()};
}

// Runs an operator on the arguments in some tuples, one tuple after another.
template <typename Operator, typename... Tuples>
void RunBothPhases(Npu& npu, const OperatorCall& call, const Operator& phases, Tuples... arguments) {
  const auto plan = [&](uint64_t* workspace_bytes, aclOpExecutor** executor) {
    std::apply([&](auto... all) { Check(phases.plan, all..., workspace_bytes, executor); },
               std::tuple_cat(arguments...));
  };
  npu.Run(plan, phases.launch, call.reproducible);
}

void RunPrompt(Npu& npu, OperatorCall& call, const Slots& slots) {
  using namespace prompt;
  call.query_lengths = Fetch(slots[kQueryLengths], call.query_lengths);
  call.key_lengths = Fetch(slots[kKeyLengths], call.key_lengths);
  CheckLengths(call, slots[kQuery]->shape, slots[kKey]->shape);
  Descriptors d(npu, call, slots);
  RunBothPhases(npu, call, cann().aclnnPromptFlashAttentionV3,
                std::tuple(d[kQuery], d[kKey], d[kValue], d[kPse], d.Mask(kMask), d.List(call.query_lengths),
                           d.List(call.key_lengths), d[kDeqScale1], d[kQuantScale1], d[kDeqScale2], d[kQuantScale2],
                           d[kQuantOffset2], call.heads, call.scale, call.pre_tokens, call.next_tokens,
                           call.layout.data(), call.kv_heads, call.sparse_mode, call.inner_precise, d[kOut]));
}

void LaunchPaged(Npu& npu, OperatorCall& call, const Slots& slots, const Integers& queries, const Integers& keys) {
  using namespace paged;
  Descriptors d(npu, call, slots);
  const int64_t page_size = slots[kKey]->shape[1], no_mode = 0;
  RunBothPhases(npu, call, cann().aclnnFusedInferAttentionScoreV2,
                std::tuple(d[kQuery], d.ListOfOne(kKey), d.ListOfOne(kValue), kUnused, d.Mask(kMask), d.List(queries),
                           d.List(keys)),
                std::array<std::nullptr_t, 7>{}, std::tuple(d[kPageTable]), std::array<std::nullptr_t, 9>{},
                std::tuple(call.heads, call.scale, call.pre_tokens, call.next_tokens, call.layout.data(), call.kv_heads,
                           call.sparse_mode, call.inner_precise, page_size, no_mode, slots[kLse].has_value(), no_mode,
                           no_mode, d[kOut], d[kLse]));
}

void RunPaged(Npu& npu, OperatorCall& call, const Slots& slots) {
  using namespace paged;
  const Integers queries = Fetch(slots[kQueryLengths]), keys = Fetch(slots[kKeyLengths]);
  const int64_t pool_pages = slots[kKey]->shape[0], page_size = slots[kKey]->shape[1];
  int64_t pages = 0;
  for (const int64_t length : keys) pages += (length + page_size - 1) / page_size;
  if (pages <= pool_pages) return LaunchPaged(npu, call, slots, queries, keys);

  // One launch may read no more pages than the pool has, and entries that share pages can.
  for (size_t entry = 0; entry < keys.size(); ++entry)
    LaunchPaged(npu, call, OneEntry(slots, entry, {kQuery, kMask, kPageTable, kOut, kLse}), {queries[entry]},
                {keys[entry]});
}

// Any version of the training pair. `call` has the running totals of packed sequences as its lengths.
void LaunchScore(Npu& npu, OperatorCall& call, const Slots& slots) {
  using namespace score;
  Descriptors d(npu, call, slots);
  const auto run = [&](const auto& phases, auto... arguments) {
    const bool is_named = call.name == phases.launch.name;
    if (is_named) RunBothPhases(npu, call, phases, arguments...);
    return is_named;
  };
  const bool has_offset = call.alibi_offset != 0;
  const std::tuple prefix(kUnused);
  const std::tuple ends(d.List(call.query_lengths), d.List(call.key_lengths));
  const std::tuple starts(has_offset ? d.List({std::max<int64_t>(call.alibi_offset, 0)}) : nullptr,
                          has_offset ? d.List({std::max<int64_t>(-call.alibi_offset, 0)}) : nullptr);
  const std::tuple scalars(call.scale, call.keep_probability, call.pre_tokens, call.next_tokens, call.heads,
                           call.layout.data(), call.inner_precise, call.sparse_mode);
  const std::tuple pse_type(call.pse_type);
  char same_as_input[] = "same_as_input";
  const std::tuple<char*> by_token(same_as_input);

  const Cann& c = cann();
  bool ran;
  if (slots.size() == kRowSum + 1) {
    const std::tuple inputs(d[kQuery], d[kKey], d[kValue], d[kPse], d[kDropMask], kUnused, d.Mask(kMask));
    const std::tuple sinks(d[kSinks]);
    const std::tuple results(d[kRowMax], d[kRowSum], kUnused, d[kOut]);
    ran = run(c.aclnnFlashAttentionScore, inputs, prefix, scalars, results) ||
          run(c.aclnnFlashAttentionScoreV2, inputs, prefix, starts, scalars, pse_type, results) ||
          run(c.aclnnFlashAttentionScoreV3, inputs, sinks, prefix, starts, scalars, pse_type, results) ||
          run(c.aclnnFlashAttentionVarLenScore, inputs, prefix, ends, scalars, results) ||
          run(c.aclnnFlashAttentionVarLenScoreV2, inputs, prefix, ends, starts, scalars, pse_type, results) ||
          run(c.aclnnFlashAttentionVarLenScoreV4, inputs, prefix, ends, scalars, by_token, results);
  } else {
    const std::tuple inputs(d[kQuery], d[kKey], d[kValue], d[kDOut], d[kPse], d[kDropMask], kUnused, d.Mask(kMask),
                            d[kRowMax], d[kRowSum], kUnused, d[kOut]);
    const std::tuple results(d[kDQuery], d[kDKey], d[kDValue], kUnused);
    ran = run(c.aclnnFlashAttentionScoreGrad, inputs, prefix, scalars, results) ||
          run(c.aclnnFlashAttentionScoreGradV2, inputs, prefix, starts, scalars, pse_type, results) ||
          run(c.aclnnFlashAttentionUnpaddingScoreGrad, inputs, prefix, ends, scalars, results) ||
          run(c.aclnnFlashAttentionUnpaddingScoreGradV2, inputs, prefix, ends, starts, scalars, pse_type, results) ||
          run(c.aclnnFlashAttentionUnpaddingScoreGradV4, inputs, prefix, ends, scalars, results, by_token);
  }
  if (!ran) throw std::invalid_argument("there is no operator " + call.name);
}

// The lists of ends have a fixed size, and repeat their last total to fill it. ALiBi allows no such empty sequences.
void RunPacked(Npu& npu, OperatorCall& call, Slots slots) {
  using namespace score;
  call.query_lengths = Fetch(slots[kQueryEnds]);
  call.key_lengths = Fetch(slots[kKeyEnds]);
  if (call.query_lengths.back() == 0) return;
  const size_t count =
      std::ranges::find(call.query_lengths, call.query_lengths.back()) - call.query_lengths.begin() + 1;
  call.query_lengths.resize(count);
  call.key_lengths.resize(count);
  if (slots[kPse]) slots[kPse]->shape[0] = count;
  LaunchScore(npu, call, slots);
}

void RunScore(Npu& npu, OperatorCall& call, const Slots& slots) {
  using namespace score;
  if (slots[kQueryEnds]) return RunPacked(npu, call, slots);
  if (!slots[kSinks] || slots[kSinks]->shape.size() == 1) return LaunchScore(npu, call, slots);

  // One launch takes one sink for each head.
  for (int64_t entry = 0; entry < slots[kQuery]->shape[0]; ++entry) {
    Slots one = OneEntry(slots, entry, {kQuery, kKey, kValue, kSinks, kOut, kRowMax, kRowSum});
    one[kSinks]->shape = {call.heads};
    LaunchScore(npu, call, one);
  }
}

}  // namespace

void Run(Npu& npu, OperatorCall call, const std::vector<Array>& arrays) {
  npu.MakeCurrent();
  if (call.name == cann().aclnnPromptFlashAttentionV3.launch.name)
    return RunPrompt(npu, call, Place(call, arrays, prompt::kOut + 1));
  if (call.name == cann().aclnnFusedInferAttentionScoreV2.launch.name)
    return RunPaged(npu, call, Place(call, arrays, paged::kLse + 1));
  const bool is_backward = call.name.find("Grad") != std::string::npos;
  RunScore(npu, call, Place(call, arrays, (is_backward ? score::kDValue : score::kRowSum) + 1));
}

}  // namespace jaxflash::ascend
