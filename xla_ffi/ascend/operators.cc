#include "operators.h"

#include <algorithm>

#include "lengths.h"

namespace jaxflash::ascend {
namespace {

// Makes the descriptors of one call, and destroys them with itself.
class Descriptors {
 public:
  Descriptors(Npu& npu, const OperatorCall& call, const std::vector<Array>& arrays, size_t slots)
      : npu_(npu), call_(call) {
    const size_t present = call.dtypes.size() - std::ranges::count(call.dtypes, kAbsent);
    if (call.dtypes.size() != slots || present != arrays.size())
      throw std::invalid_argument("the arrays of the call are not those of " + call.name);
    auto next = arrays.begin();
    for (const int64_t dtype : call.dtypes) arrays_.push_back(dtype == kAbsent ? nullptr : &*next++);
  }

  ~Descriptors() {
    for (acl::Tensor tensor : tensors_) Release(cann().aclDestroyTensor, tensor);
    for (acl::IntArray list : lists_) Release(cann().aclDestroyIntArray, list);
  }

  const Array* array(int slot) const { return arrays_[slot]; }

  acl::Tensor operator[](int slot) {
    if (!arrays_[slot]) return nullptr;
    return Describe(*arrays_[slot]->memory, arrays_[slot]->shape, static_cast<acl::DataType>(call_.dtypes[slot]));
  }

  acl::Tensor Mask(int slot) {
    if (arrays_[slot] || call_.sparse_mode < 2) return (*this)[slot];
    return Describe(npu_.CompressedMask(), {kCompressedMaskSide, kCompressedMaskSide}, acl::DataType::kBool);
  }

  acl::IntArray List(const Integers& values) {
    if (values.empty()) return nullptr;
    acl::IntArray list = cann().aclCreateIntArray.address(values.data(), values.size());
    if (!list) Fail(cann(), "aclCreateIntArray failed");
    return lists_.emplace_back(list);
  }

 private:
  acl::Tensor Describe(const Allocation& memory, const Integers& shape, acl::DataType dtype) {
    Integers strides(shape.size(), 1);
    for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
    acl::Tensor tensor = cann().aclCreateTensor.address(shape.data(), shape.size(), dtype, strides.data(), 0,
                                                        acl::Format::kNd, shape.data(), shape.size(), memory.address());
    if (!tensor) Fail(cann(), "aclCreateTensor failed");
    return tensors_.emplace_back(tensor);
  }

  Npu& npu_;
  const OperatorCall& call_;
  std::vector<const Array*> arrays_;
  std::vector<acl::Tensor> tensors_;
  std::vector<acl::IntArray> lists_;
};

template <typename Signature, typename... Arguments>
void RunBothPhases(Npu& npu, const acl::Function<Signature>& plan, const acl::Function<acl::Launch>& launch,
                   Arguments... arguments) {
  uint64_t workspace_bytes = 0;
  aclOpExecutor* executor = nullptr;
  Check(plan, arguments..., &workspace_bytes, &executor);
  npu.Launch(launch, executor, workspace_bytes);
}

// The operator takes lengths on the host.
void FetchLengths(const Array* traced, Integers& lengths) {
  if (!traced) return;
  std::vector<int32_t> values(traced->memory->bytes() / sizeof(int32_t));
  traced->memory->ToHost(values.data());
  lengths.assign(values.begin(), values.end());
}

void RunPrompt(Npu& npu, OperatorCall& call, const std::vector<Array>& arrays) {
  using namespace prompt;
  Descriptors slots(npu, call, arrays, kOut + 1);
  FetchLengths(slots.array(kQueryLengths), call.query_lengths);
  FetchLengths(slots.array(kKeyLengths), call.key_lengths);
  CheckLengths(call, slots.array(kQuery)->shape, slots.array(kKey)->shape);
  RunBothPhases(npu, cann().aclnnPromptFlashAttentionV3GetWorkspaceSize, cann().aclnnPromptFlashAttentionV3,
                slots[kQuery], slots[kKey], slots[kValue], slots[kPse], slots.Mask(kMask),
                slots.List(call.query_lengths), slots.List(call.key_lengths), slots[kDeqScale1], slots[kQuantScale1],
                slots[kDeqScale2], slots[kQuantScale2], slots[kQuantOffset2], call.heads, call.scale, call.pre_tokens,
                call.next_tokens, call.layout.data(), call.kv_heads, call.sparse_mode, call.inner_precise, slots[kOut]);
}

// Dropout, prefixes and the reserved arguments of the training pair.
constexpr std::nullptr_t kUnused = nullptr;
constexpr double kKeepAll = 1;

void RunScore(Npu& npu, OperatorCall& call, const std::vector<Array>& arrays) {
  using namespace score;
  Descriptors slots(npu, call, arrays, kRowSum + 1);
  RunBothPhases(npu, cann().aclnnFlashAttentionScoreGetWorkspaceSize, cann().aclnnFlashAttentionScore, slots[kQuery],
                slots[kKey], slots[kValue], slots[kPse], kUnused, kUnused, slots.Mask(kMask), kUnused, call.scale,
                kKeepAll, call.pre_tokens, call.next_tokens, call.heads, call.layout.data(), call.inner_precise,
                call.sparse_mode, slots[kRowMax], slots[kRowSum], kUnused, slots[kOut]);
}

void RunScoreGrad(Npu& npu, OperatorCall& call, const std::vector<Array>& arrays) {
  using namespace score_grad;
  Descriptors slots(npu, call, arrays, kDValue + 1);
  RunBothPhases(npu, cann().aclnnFlashAttentionScoreGradGetWorkspaceSize, cann().aclnnFlashAttentionScoreGrad,
                slots[kQuery], slots[kKey], slots[kValue], slots[kDOut], slots[kPse], kUnused, kUnused,
                slots.Mask(kMask), slots[kRowMax], slots[kRowSum], kUnused, slots[kOut], kUnused, call.scale, kKeepAll,
                call.pre_tokens, call.next_tokens, call.heads, call.layout.data(), call.inner_precise, call.sparse_mode,
                slots[kDQuery], slots[kDKey], slots[kDValue], kUnused);
}

}  // namespace

void Run(Npu& npu, OperatorCall call, const std::vector<Array>& arrays) {
  npu.MakeCurrent();
  if (call.name == "aclnnPromptFlashAttentionV3") return RunPrompt(npu, call, arrays);
  if (call.name == "aclnnFlashAttentionScore") return RunScore(npu, call, arrays);
  if (call.name == "aclnnFlashAttentionScoreGrad") return RunScoreGrad(npu, call, arrays);
  throw std::invalid_argument("there is no operator " + call.name);
}

}  // namespace jaxflash::ascend
