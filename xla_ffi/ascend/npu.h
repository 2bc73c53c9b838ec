// One NPU and its memory. Every function here may be called from any thread, and has finished when it returns.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "cann.h"

namespace jaxflash::ascend {

inline constexpr int64_t kCompressedMaskSide = 2048;

class Npu;

class Allocation {
 public:
  Allocation(Npu& npu, size_t bytes);
  ~Allocation();
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  static std::shared_ptr<Allocation> FromHost(Npu& npu, const void* data, size_t bytes);
  void ToHost(void* data) const;

  void* address() const { return address_; }
  size_t bytes() const { return bytes_; }

 private:
  Npu& npu_;
  size_t bytes_;
  void* address_ = nullptr;  // null when there are no bytes
};

class Npu {
 public:
  // Opens the device at its first use, so that listing devices claims none.
  static Npu& Get(int ordinal);

  // CANN keeps the current context per thread.
  void MakeCurrent() const { Check(cann().aclrtSetCurrentContext, context_); }
  acl::Context context() const { return context_; }

  // The mask of sparse modes 2 to 4: ones strictly above the diagonal.
  const Allocation& CompressedMask();

  // Both phases of an aclnn call. `plan` makes the first.
  using Plan = std::function<void(uint64_t* workspace_bytes, aclOpExecutor**)>;
  void Run(const Plan& plan, const acl::Function<acl::Launch>& launch, bool reproducible);

 private:
  explicit Npu(int ordinal);

  // The second phase. It uses up the executor, whatever happens.
  void Launch(const acl::Function<acl::Launch>& launch, aclOpExecutor* executor, uint64_t workspace_bytes);

  acl::Context context_ = nullptr;
  acl::Stream stream_ = nullptr;
  std::mutex mutex_;  // guards the context's options, the stream and all below
  bool is_deterministic_ = false;
  std::shared_ptr<Allocation> compressed_mask_;
  std::unique_ptr<Allocation> workspace_;
};

}  // namespace jaxflash::ascend
