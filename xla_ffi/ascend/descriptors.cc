#include "descriptors.h"

namespace jaxflash::ascend {

Descriptors::~Descriptors() {
  for (acl::Tensor tensor : tensors_) Release(cann().aclDestroyTensor, tensor);
  for (acl::TensorList list : tensor_lists_) Release(cann().aclDestroyTensorList, list);
  for (acl::IntArray list : integer_lists_) Release(cann().aclDestroyIntArray, list);
}

acl::Tensor Descriptors::operator[](int slot) {
  const std::optional<Array>& array = slots_.at(slot);
  if (!array) return nullptr;
  return Describe(*array->memory, array->shape, array->offset, static_cast<acl::DataType>(call_.dtypes[slot]));
}

acl::Tensor Descriptors::Mask(int slot) {
  if (slots_.at(slot) || call_.sparse_mode < 2) return (*this)[slot];
  return Describe(npu_.CompressedMask(), {kCompressedMaskSide, kCompressedMaskSide}, 0, acl::DataType::kBool);
}

acl::TensorList Descriptors::ListOfOne(int slot) {
  const acl::Tensor tensor = (*this)[slot];
  acl::TensorList list = cann().aclCreateTensorList.address(&tensor, 1);
  if (!list) Fail(cann(), "aclCreateTensorList failed");
  std::erase(tensors_, tensor);  // the list destroys it
  return tensor_lists_.emplace_back(list);
}

acl::IntArray Descriptors::List(const Integers& values) {
  if (values.empty()) return nullptr;
  acl::IntArray list = cann().aclCreateIntArray.address(values.data(), values.size());
  if (!list) Fail(cann(), "aclCreateIntArray failed");
  return integer_lists_.emplace_back(list);
}

acl::Tensor Descriptors::Describe(const Allocation& memory, const Integers& shape, int64_t offset,
                                  acl::DataType dtype) {
  Integers strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  const Integers storage = offset == 0 ? shape : Integers{offset + shape[0] * strides[0]};
  acl::Tensor tensor =
      cann().aclCreateTensor.address(shape.data(), shape.size(), dtype, strides.data(), offset, acl::Format::kNd,
                                     storage.data(), storage.size(), memory.address());
  if (!tensor) Fail(cann(), "aclCreateTensor failed");
  return tensors_.emplace_back(tensor);
}

}  // namespace jaxflash::ascend
