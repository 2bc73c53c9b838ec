// The part of CANN's C interface that we call. tests/backends/ascend/test_headers.py compares it with Huawei's headers.
#pragma once

#include <cstddef>
#include <cstdint>

struct aclTensor;
struct aclTensorList;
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
enum class SystemOption { kDeterministic = 0 };

using Tensor = const aclTensor*;
using TensorList = const aclTensorList*;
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
  X(aclDestroyIntArray, Status(IntArray))                                                                         \
  X(aclCreateTensorList, aclTensorList*(const Tensor* tensors, uint64_t count))                                   \
  X(aclDestroyTensorList, Status(TensorList))

// Runs of parameters that all versions of the training pair share.
#define JAXFLASH_SCORE_INPUTS \
  Tensor query, Tensor key, Tensor value, Tensor pse, Tensor drop_mask, Tensor padding_mask, Tensor mask
#define JAXFLASH_GRAD_INPUTS                                                                               \
  Tensor query, Tensor key, Tensor value, Tensor d_out, Tensor pse, Tensor drop_mask, Tensor padding_mask, \
  Tensor mask, Tensor row_max, Tensor row_sum, Tensor softmax_in, Tensor out
#define JAXFLASH_ENDS IntArray query_ends, IntArray key_ends
#define JAXFLASH_STARTS IntArray query_start, IntArray key_start
#define JAXFLASH_SCALARS                                                                                       \
  double scale, double keep_probability, int64_t pre_tokens, int64_t next_tokens, int64_t heads, char* layout, \
  int64_t inner_precise, int64_t sparse_mode
#define JAXFLASH_SCORE_RESULTS Tensor row_max, Tensor row_sum, Tensor softmax_out, Tensor out
#define JAXFLASH_GRAD_RESULTS Tensor d_query, Tensor d_key, Tensor d_value, Tensor d_pse

// Not every product or release has these.
#define JAXFLASH_ACL_OPTIONAL(X)                                 \
  X(aclSetAclOpExecutorRepeatable, Status(aclOpExecutor*))       \
  X(aclDestroyAclOpExecutor, Status(aclOpExecutor*))             \
  X(aclrtCtxSetSysParamOpt, Status(SystemOption, int64_t value))

// Nor these. Each entry is X(operator, the parameters of its first phase but the last two).
#define JAXFLASH_ACL_OPERATORS(X)                                                                                 \
  X(aclnnPromptFlashAttentionV3, Tensor query, Tensor key, Tensor value, Tensor pse, Tensor mask,                 \
    IntArray query_lengths, IntArray key_lengths, Tensor deq_scale1, Tensor quant_scale1, Tensor deq_scale2,      \
    Tensor quant_scale2, Tensor quant_offset2, int64_t heads, double scale, int64_t pre_tokens,                   \
    int64_t next_tokens, char* layout, int64_t kv_heads, int64_t sparse_mode, int64_t inner_precise, Tensor out)  \
  X(aclnnFusedInferAttentionScoreV2, Tensor query, TensorList key, TensorList value, Tensor pse, Tensor mask,     \
    IntArray query_lengths, IntArray key_lengths, Tensor deq_scale1, Tensor quant_scale1, Tensor deq_scale2,      \
    Tensor quant_scale2, Tensor quant_offset2, Tensor antiquant_scale, Tensor antiquant_offset,                   \
    Tensor page_table, Tensor query_padding, Tensor key_padding, Tensor key_antiquant_scale,                      \
    Tensor key_antiquant_offset, Tensor value_antiquant_scale, Tensor value_antiquant_offset, Tensor key_prefix,  \
    Tensor value_prefix, IntArray prefix_length, int64_t heads, double scale, int64_t pre_tokens,                 \
    int64_t next_tokens, char* layout, int64_t kv_heads, int64_t sparse_mode, int64_t inner_precise,              \
    int64_t page_size, int64_t antiquant_mode, bool gives_lse, int64_t key_antiquant_mode,                        \
    int64_t value_antiquant_mode, Tensor out, Tensor lse)                                                         \
  X(aclnnFlashAttentionScore, JAXFLASH_SCORE_INPUTS, IntArray prefix, JAXFLASH_SCALARS, JAXFLASH_SCORE_RESULTS)   \
  X(aclnnFlashAttentionScoreV2, JAXFLASH_SCORE_INPUTS, IntArray prefix, JAXFLASH_STARTS, JAXFLASH_SCALARS,        \
    int64_t pse_type, JAXFLASH_SCORE_RESULTS)                                                                     \
  X(aclnnFlashAttentionScoreV3, JAXFLASH_SCORE_INPUTS, Tensor sinks, IntArray prefix, JAXFLASH_STARTS,            \
    JAXFLASH_SCALARS, int64_t pse_type, JAXFLASH_SCORE_RESULTS)                                                   \
  X(aclnnFlashAttentionVarLenScore, JAXFLASH_SCORE_INPUTS, IntArray prefix, JAXFLASH_ENDS, JAXFLASH_SCALARS,      \
    JAXFLASH_SCORE_RESULTS)                                                                                       \
  X(aclnnFlashAttentionVarLenScoreV2, JAXFLASH_SCORE_INPUTS, IntArray prefix, JAXFLASH_ENDS, JAXFLASH_STARTS,     \
    JAXFLASH_SCALARS, int64_t pse_type, JAXFLASH_SCORE_RESULTS)                                                   \
  X(aclnnFlashAttentionVarLenScoreV4, JAXFLASH_SCORE_INPUTS, IntArray prefix, JAXFLASH_ENDS, JAXFLASH_SCALARS,    \
    char* statistics_layout, JAXFLASH_SCORE_RESULTS)                                                              \
  X(aclnnFlashAttentionScoreGrad, JAXFLASH_GRAD_INPUTS, IntArray prefix, JAXFLASH_SCALARS, JAXFLASH_GRAD_RESULTS) \
  X(aclnnFlashAttentionScoreGradV2, JAXFLASH_GRAD_INPUTS, IntArray prefix, JAXFLASH_STARTS, JAXFLASH_SCALARS,     \
    int64_t pse_type, JAXFLASH_GRAD_RESULTS)                                                                      \
  X(aclnnFlashAttentionUnpaddingScoreGrad, JAXFLASH_GRAD_INPUTS, IntArray prefix, JAXFLASH_ENDS,                  \
    JAXFLASH_SCALARS, JAXFLASH_GRAD_RESULTS)                                                                      \
  X(aclnnFlashAttentionUnpaddingScoreGradV2, JAXFLASH_GRAD_INPUTS, IntArray prefix, JAXFLASH_ENDS,                \
    JAXFLASH_STARTS, JAXFLASH_SCALARS, int64_t pse_type, JAXFLASH_GRAD_RESULTS)                                   \
  X(aclnnFlashAttentionUnpaddingScoreGradV4, JAXFLASH_GRAD_INPUTS, IntArray prefix, JAXFLASH_ENDS,                \
    JAXFLASH_SCALARS, JAXFLASH_GRAD_RESULTS, char* statistics_layout)
// clang-format on

using Launch = Status(void* workspace, uint64_t workspace_bytes, aclOpExecutor*, Stream);

template <typename Signature>
struct Function {
  const char* name;
  Signature* address = nullptr;
};

template <typename... Parameters>
struct Operator {
  Function<Status(Parameters..., uint64_t* workspace_bytes, aclOpExecutor**)> plan;
  Function<Launch> launch;
};

// Turns a list of named parameters into one of types.
template <typename... Parameters>
Operator<Parameters...> OperatorTaking(void (*)(Parameters...));

struct Functions {
#define JAXFLASH_DECLARE(symbol, ...) Function<__VA_ARGS__> symbol{#symbol};
  JAXFLASH_ACL_RUNTIME(JAXFLASH_DECLARE)
  JAXFLASH_ACL_DESCRIPTORS(JAXFLASH_DECLARE)
  JAXFLASH_ACL_OPTIONAL(JAXFLASH_DECLARE)
#undef JAXFLASH_DECLARE
#define JAXFLASH_DECLARE(symbol, ...) \
  decltype(OperatorTaking(static_cast<void (*)(__VA_ARGS__)>(nullptr))) symbol{{#symbol "GetWorkspaceSize"}, {#symbol}};
  JAXFLASH_ACL_OPERATORS(JAXFLASH_DECLARE)
#undef JAXFLASH_DECLARE
};

}  // namespace jaxflash::ascend::acl
