// Describes the arrays of a call to CANN.
#pragma once

#include <optional>

#include "npu.h"
#include "operator_call.h"

namespace jaxflash::ascend {

// A dense row-major array on an NPU.
struct Array {
  std::shared_ptr<Allocation> memory;
  Integers shape;
  int64_t offset = 0;  // in elements
};

// A call's array in each slot, if it has one there.
using Slots = std::vector<std::optional<Array>>;

// Makes the descriptors of one launch, and destroys them with itself.
class Descriptors {
 public:
  Descriptors(Npu& npu, const OperatorCall& call, const Slots& slots) : npu_(npu), call_(call), slots_(slots) {}
  ~Descriptors();
  Descriptors(const Descriptors&) = delete;
  Descriptors& operator=(const Descriptors&) = delete;

  // Null for an absent array.
  acl::Tensor operator[](int slot);

  // The same, but the sparse modes that read the compressed mask get that.
  acl::Tensor Mask(int slot);

  acl::TensorList ListOfOne(int slot);

  // Null for no values.
  acl::IntArray List(const Integers& values);

 private:
  acl::Tensor Describe(const Allocation& memory, const Integers& shape, int64_t offset, acl::DataType dtype);

  Npu& npu_;
  const OperatorCall& call_;
  const Slots& slots_;
  std::vector<acl::Tensor> tensors_;
  std::vector<acl::TensorList> tensor_lists_;
  std::vector<acl::IntArray> integer_lists_;
};

}  // namespace jaxflash::ascend
