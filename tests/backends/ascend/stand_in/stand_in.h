// A stand-in for CANN, for the tests only. It follows Huawei's documents, and includes nothing of jaxflash.
//
// Where the documents are silent it is unkind: fresh memory and unspecified outputs are NaN, device pointers fault
// when the host reads them, and no work happens before the stream is synchronised.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

enum DataType { kFloat = 0, kFloat16 = 1, kInt8 = 2, kInt32 = 3, kUint8 = 4, kUint64 = 10, kBool = 12, kBf16 = 27 };
enum Status { kOk = 0, kRepeatedInit = 100002, kNullPointer = 161001, kInvalid = 161002, kRuntimeError = 361001 };

using Shape = std::vector<int64_t>;

struct aclTensor {
  Shape shape;
  DataType dtype;
  char* address;
  int64_t offset = 0;  // in elements

  int64_t size() const;
  int64_t element_bytes() const;
};

struct aclTensorList {
  std::vector<const aclTensor*> tensors;
};

struct aclIntArray {
  Shape values;
};

struct aclOpExecutor;

// What a call that breaks the rules throws.
struct Refusal {
  Status status;
  std::string message;
};

#define REQUIRE(condition) ((condition) ? void() : throw Refusal{kInvalid, "not met: " #condition})

// Runs the body of an exported function under the lock, unless a failure was ordered for it.
int Enter(const char* function, const std::function<void()>& body);

// A copy of a live descriptor of memory on the current device. For a null pointer, its address is null.
aclTensor Resolve(const aclTensor* tensor);
aclTensor Resolve(const aclTensorList* list_of_one);
Shape Resolve(const aclIntArray* array);

// The host memory behind a tensor.
char* Storage(const aclTensor& tensor);

const std::string& Chip();

// The two phases. `description` is fields of a JSON object, for the tests to read.
void Plan(const std::string& name, const std::string& description, std::vector<aclTensor> tensors,
          std::function<void()> work, uint64_t* workspace_bytes, aclOpExecutor** executor);
int Launch(const char* name, void* workspace, uint64_t workspace_bytes, aclOpExecutor* executor, void* stream);

#define SECOND_PHASE(name)                                                           \
  int name(void* workspace, uint64_t bytes, aclOpExecutor* executor, void* stream) { \
    return Launch(#name, workspace, bytes, executor, stream);                        \
  }
