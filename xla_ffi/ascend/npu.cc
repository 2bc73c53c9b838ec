#include "npu.h"

#include <algorithm>
#include <map>
#include <vector>

namespace jaxflash::ascend {
namespace {

// Only a launch frees an ordinary executor; a repeatable one is the caller's to destroy.
void Discard(aclOpExecutor* executor) {
  if (!cann().aclSetAclOpExecutorRepeatable.address || !cann().aclDestroyAclOpExecutor.address) return;
  Release(cann().aclSetAclOpExecutorRepeatable, executor);
  Release(cann().aclDestroyAclOpExecutor, executor);
}

}  // namespace

Allocation::Allocation(Npu& npu, size_t bytes) : npu_(npu), bytes_(bytes) {
  if (bytes == 0) return;
  npu.MakeCurrent();
  Check(cann().aclrtMalloc, &address_, bytes, acl::MallocPolicy::kHugeFirst);
}

Allocation::~Allocation() {
  if (!address_) return;
  Release(cann().aclrtSetCurrentContext, npu_.context());
  Release(cann().aclrtFree, address_);
}

std::shared_ptr<Allocation> Allocation::FromHost(Npu& npu, const void* data, size_t bytes) {
  auto allocation = std::make_shared<Allocation>(npu, bytes);
  if (bytes > 0) Check(cann().aclrtMemcpy, allocation->address_, bytes, data, bytes, acl::CopyKind::kHostToDevice);
  return allocation;
}

void Allocation::ToHost(void* data) const {
  if (bytes_ == 0) return;
  npu_.MakeCurrent();
  Check(cann().aclrtMemcpy, data, bytes_, address_, bytes_, acl::CopyKind::kDeviceToHost);
}

Npu& Npu::Get(int ordinal) {
  static std::mutex mutex;
  static auto& opened = *new std::map<int, Npu*>;  // never destroyed: CANN may be gone by then
  if (ordinal < 0 || ordinal >= cann().device_count)
    throw std::invalid_argument("there is no NPU " + std::to_string(ordinal));
  const std::lock_guard lock(mutex);
  Npu*& npu = opened[ordinal];
  if (!npu) npu = new Npu(ordinal);
  return *npu;
}

Npu::Npu(int ordinal) {
  Check(cann().aclrtSetDevice, ordinal);
  try {
    Check(cann().aclrtGetCurrentContext, &context_);
    Check(cann().aclrtCreateStream, &stream_);
  } catch (...) {
    Release(cann().aclrtResetDevice, ordinal);
    throw;
  }
}

const Allocation& Npu::CompressedMask() {
  const std::lock_guard lock(mutex_);
  if (!compressed_mask_) {
    std::vector<uint8_t> hidden(kCompressedMaskSide * kCompressedMaskSide, 1);
    for (int64_t row = 0; row < kCompressedMaskSide; ++row) std::fill_n(&hidden[row * kCompressedMaskSide], row + 1, 0);
    compressed_mask_ = Allocation::FromHost(*this, hidden.data(), hidden.size());
  }
  return *compressed_mask_;
}

void Npu::Run(const Plan& plan, const acl::Function<acl::Launch>& launch, bool reproducible) {
  const std::lock_guard lock(mutex_);
  // The context's option, which both phases read. Another library that shares the context may have turned it off.
  if (reproducible || is_deterministic_) {
    Check(cann().aclrtCtxSetSysParamOpt, acl::SystemOption::kDeterministic, reproducible);
    is_deterministic_ = reproducible;
  }
  uint64_t workspace_bytes = 0;
  aclOpExecutor* executor = nullptr;
  plan(&workspace_bytes, &executor);
  Launch(launch, executor, workspace_bytes);
}

void Npu::Launch(const acl::Function<acl::Launch>& launch, aclOpExecutor* executor, uint64_t workspace_bytes) {
  std::unique_ptr<aclOpExecutor, decltype(&Discard)> unlaunched(executor, Discard);
  if (!workspace_ || workspace_->bytes() < workspace_bytes) {
    workspace_.reset();  // first, so that the two never need room together
    workspace_ = std::make_unique<Allocation>(*this, workspace_bytes);
  }
  try {
    Check(launch, workspace_->address(), workspace_bytes, unlaunched.release(), stream_);
    Check(cann().aclrtSynchronizeStream, stream_);
  } catch (...) {
    // Some of the work may still be queued, and the caller is about to free its memory.
    Release(cann().aclrtSynchronizeStream, stream_);
    throw;
  }
}

}  // namespace jaxflash::ascend
