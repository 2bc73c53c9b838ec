// The part of CANN's C interface that we call. tests/backends/ascend/test_headers.py compares it with Huawei's headers.
#pragma once

#include <cstddef>
#include <cstdint>

struct aclTensor;
struct aclIntArray;
struct aclOpExecutor;

namespace jaxflash::ascend::acl {

using Status = int;
using Context = void*;
using Stream = void*;

inline constexpr Status kSuccess = 0, kAlreadyInitialized = 100002;

enum class DataType {
  kFloat = 0,
  kFloat16 = 1,
  kInt8 = 2,
  kInt32 = 3,
  kUint8 = 4,
  kUint64 = 10,
  kBool = 12,
  kBf16 = 27
};
enum class Format { kNd = 2 };
enum class CopyKind { kHostToDevice = 1, kDeviceToHost = 2 };
enum class MallocPolicy { kHugeFirst = 0 };

using Tensor = const aclTensor*;
using IntArray = const aclIntArray*;

// Each entry is X(symbol, function type).
// clang-format off
#define JAXFLASH_ACL_RUNTIME(X)                                                   \
  X(aclInit, Status(const char* config))                                          \
  X(aclGetRecentErrMsg, const char*())                                            \
  X(aclrtGetSocName, const char*())                                               \
  X(aclrtGetDeviceCount, Status(uint32_t* count))                                 \
  X(aclrtSetDevice, Status(int32_t device))                                       \
  X(aclrtResetDevice, Status(int32_t device))                                     \
  X(aclrtGetCurrentContext, Status(Context*))                                     \
  X(aclrtSetCurrentContext, Status(Context))                                      \
  X(aclrtCreateStream, Status(Stream*))                                           \
  X(aclrtSynchronizeStream, Status(Stream))                                       \
  X(aclrtMalloc, Status(void** address, size_t bytes, MallocPolicy))              \
  X(aclrtFree, Status(void* address))                                             \
  X(aclrtMemcpy, Status(void* to, size_t room, const void* from, size_t bytes, CopyKind))

#define JAXFLASH_ACL_DESCRIPTORS(X)                                                                               \
  X(aclCreateTensor, aclTensor*(const int64_t* shape, uint64_t rank, DataType, const int64_t* strides,            \
                                int64_t offset, Format, const int64_t* storage_shape, uint64_t storage_rank,      \
                                void* data))                                                                      \
  X(aclDestroyTensor, Status(Tensor))                                                                             \
  X(aclCreateIntArray, aclIntArray*(const int64_t* values, uint64_t count))                                       \
  X(aclDestroyIntArray, Status(IntArray))

// Not every product or release has these.
#define JAXFLASH_ACL_OPTIONAL(X)                                                                                  \
  X(aclSetAclOpExecutorRepeatable, Status(aclOpExecutor*))                                                        \
  X(aclDestroyAclOpExecutor, Status(aclOpExecutor*))                                                              \
  X(aclnnPromptFlashAttentionV3, Launch)                                                                          \
  X(aclnnPromptFlashAttentionV3GetWorkspaceSize,                                                                  \
    Status(Tensor query, Tensor key, Tensor value, Tensor pse, Tensor mask, IntArray query_lengths,               \
           IntArray key_lengths, Tensor deq_scale1, Tensor quant_scale1, Tensor deq_scale2, Tensor quant_scale2,  \
           Tensor quant_offset2, int64_t heads, double scale, int64_t pre_tokens, int64_t next_tokens,            \
           char* layout, int64_t kv_heads, int64_t sparse_mode, int64_t inner_precise, Tensor out,                \
           uint64_t* workspace_bytes, aclOpExecutor**))                                                           \
  X(aclnnFlashAttentionScore, Launch)                                                                             \
  X(aclnnFlashAttentionScoreGetWorkspaceSize,                                                                     \
    Status(Tensor query, Tensor key, Tensor value, Tensor pse, Tensor drop_mask, Tensor padding_mask,             \
           Tensor mask, IntArray prefix, double scale, double keep_probability, int64_t pre_tokens,               \
           int64_t next_tokens, int64_t heads, char* layout, int64_t inner_precise, int64_t sparse_mode,          \
           Tensor row_max, Tensor row_sum, Tensor softmax_out, Tensor out, uint64_t* workspace_bytes,             \
           aclOpExecutor**))                                                                                      \
  X(aclnnFlashAttentionScoreGrad, Launch)                                                                         \
  X(aclnnFlashAttentionScoreGradGetWorkspaceSize,                                                                 \
    Status(Tensor query, Tensor key, Tensor value, Tensor d_out, Tensor pse, Tensor drop_mask,                    \
           Tensor padding_mask, Tensor mask, Tensor row_max, Tensor row_sum, Tensor softmax_in, Tensor out,       \
           IntArray prefix, double scale, double keep_probability, int64_t pre_tokens, int64_t next_tokens,       \
           int64_t heads, char* layout, int64_t inner_precise, int64_t sparse_mode, Tensor d_query, Tensor d_key, \
           Tensor d_value, Tensor d_pse, uint64_t* workspace_bytes, aclOpExecutor**))
// clang-format on

using Launch = Status(void* workspace, uint64_t workspace_bytes, aclOpExecutor*, Stream);

template <typename Signature>
struct Function {
  const char* name;
  Signature* address = nullptr;
};

struct Functions {
#define JAXFLASH_DECLARE(symbol, ...) Function<__VA_ARGS__> symbol{#symbol};
  JAXFLASH_ACL_RUNTIME(JAXFLASH_DECLARE)
  JAXFLASH_ACL_DESCRIPTORS(JAXFLASH_DECLARE)
  JAXFLASH_ACL_OPTIONAL(JAXFLASH_DECLARE)
#undef JAXFLASH_DECLARE
};

}  // namespace jaxflash::ascend::acl
