// Reads a Problem out of an XLA FFI call. jaxflash/backends/ffi/__init__.py is the other end.
//
// A partitioned call (jaxflash/backends/ffi/presentation.py) shows its arrays in another shape over the same memory,
// and with fewer batch entries and heads. So sizes that partitioning cannot change come as attributes, and the rest
// follow from leading axes and element counts.
#pragma once

#include <array>
#include <optional>
#include <stdexcept>
#include <string>

#include "problem.h"
#include "xla/ffi/api/ffi.h"

namespace jaxflash {

namespace ffi = xla::ffi;

inline constexpr int64_t kAbi = 1;

template <typename T>
T Attribute(const ffi::Dictionary& attributes, std::string_view name) {
  auto value = attributes.get<T>(name);
  if (!value.has_value()) throw std::invalid_argument("the call lacks its attribute " + std::string(name));
  return *value;
}

// Runs a handler's body, turning exceptions into XLA errors.
template <typename Body>
ffi::Error Guarded(Body&& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxflash: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxflash: ") + error.what());
  }
}

class Call {
 public:
  Call(const ffi::RemainingArgs& arguments, const ffi::RemainingRets& results, const ffi::Dictionary& attributes)
      : attributes_(attributes) {
    if (Integer("abi") != kAbi) throw std::invalid_argument("this program was compiled by another release");
    const int64_t given = Integer("arguments"), wanted = Integer("results");
    for (size_t slot = 0, next = 0; slot < arguments_.size(); ++slot)
      if (given >> slot & 1) arguments_[slot] = arguments.get<ffi::AnyBuffer>(next++).value();
    for (size_t slot = 0, next = 0; slot < results_.size(); ++slot)
      if (wanted >> slot & 1) results_[slot] = *results.get<ffi::AnyBuffer>(next++).value();
  }

  ForwardProblem Forward() const {
    return {Common(results_[3]), Data<void>(results_[0]), Data<float>(results_[1]), Data<float>(results_[2])};
  }

  BackwardProblem Backward() const {
    BackwardProblem problem{Common(results_[6])};
    problem.out = Data<void>(arguments_[kOut]);
    problem.lse = Data<float>(arguments_[kLse]);
    problem.row_max = Data<float>(arguments_[kRowMax]);
    problem.d_out = Data<void>(arguments_[kDOut]);
    problem.d_lse = Data<float>(arguments_[kDLse]);
    problem.d_query = Data<void>(results_[0]);
    problem.d_key = Data<void>(results_[1]);
    problem.d_value = Data<void>(results_[2]);
    problem.d_bias = Data<void>(results_[3]);
    if (results_[3]) problem.d_bias_dtype = TypeOf(*results_[3]);
    problem.d_sinks = Data<float>(results_[4]);
    problem.d_scales = Data<float>(results_[5]);
    return problem;
  }

 private:
  using Slot = std::optional<ffi::AnyBuffer>;

  // The fields of Operands, Outputs and Cotangents, in order.
  // clang-format off
  enum Argument {
    kQuery, kKey, kValue, kBias, kMask, kSinks, kAlibiSlopes, kScale, kDropoutSeeds, kQueryLengths, kKeyLengths,
    kOffsets, kQuerySegments, kKeySegments, kPageTable, kOut, kLse, kRowMax, kDOut, kDLse, kArguments
  };
  // clang-format on

  template <typename T>
  static T* Data(const Slot& slot) {
    return slot ? static_cast<T*>(slot->untyped_data()) : nullptr;
  }

  static DType TypeOf(const ffi::AnyBuffer& buffer) {
    switch (buffer.element_type()) {
      case ffi::BF16:
        return DType::kBFloat16;
      case ffi::F16:
        return DType::kFloat16;
      case ffi::F32:
        return DType::kFloat32;
      case ffi::PRED:
        return DType::kBool;
      default:
        throw std::invalid_argument("an array has an unsupported dtype");
    }
  }

  int64_t Integer(std::string_view name) const { return Attribute<int64_t>(attributes_, name); }

  // A partitioned call shows each batch axis as two: [*shares of the batch, shares of the heads, *rest of the batch].
  int64_t BatchSize(const Slot& slot, int64_t axis) const {
    const auto shape = slot->dimensions();
    return attributes_.contains("partitioned") ? shape[axis] * shape[Integer("batch_rank") + 1 + axis] : shape[axis];
  }

  // The array's last two axes are queries and keys, and whatever else is not batch is heads.
  Broadcast Layout(const Slot& slot, const Problem& problem) const {
    if (!slot) return {};
    const auto shape = slot->dimensions();
    const int64_t rank = shape.size(), batch_rank = Integer("batch_rank");
    int64_t heads = slot->element_count() / (shape[rank - 1] * shape[rank - 2]);
    for (int64_t axis = 0; axis < batch_rank; ++axis) heads /= BatchSize(slot, axis);

    int64_t dense = 1;
    const auto stride = [&](int64_t size, int64_t full_size) {
      const int64_t step = size == full_size && size > 1 ? dense : 0;
      dense *= size;
      return step;
    };
    Broadcast layout;
    layout.key_stride = stride(shape[rank - 1], problem.keys);
    layout.query_stride = stride(shape[rank - 2], problem.queries);
    layout.head_stride = stride(heads, problem.heads);
    for (int64_t axis = batch_rank - 1; axis >= 0; --axis) {
      const int64_t full = BatchSize(arguments_[kQuery], axis), step = stride(BatchSize(slot, axis), full);
      auto& axes = layout.batch_axes;
      if (full == 1) continue;
      if (!axes.empty() && axes.back().size * axes.back().stride == step) {
        axes.back().size *= full;
      } else {
        axes.push_back({full, step});
      }
    }
    layout.elements = dense;
    layout.dtype = TypeOf(*slot);
    return layout;
  }

  Problem Common(const Slot& scratch) const {
    const ffi::AnyBuffer& query = *arguments_[kQuery];
    Problem p{};
    p.batch = 1;
    for (int64_t axis = Integer("batch_rank") - 1; axis >= 0; --axis) p.batch *= BatchSize(arguments_[kQuery], axis);
    p.queries = Integer("queries");
    p.keys = Integer("keys");
    p.head_size = Integer("head_size");
    p.value_size = Integer("value_size");
    p.heads = query.element_count() / (p.batch * p.queries * p.head_size);
    p.kv_heads = p.heads / Integer("group");
    p.dtype = TypeOf(query);

    p.scale = Attribute<float>(attributes_, "scale");
    p.softcap = Attribute<float>(attributes_, "softcap");
    p.left = Integer("left");
    p.right = Integer("right");
    p.offset = Integer("offset");
    p.dropout_threshold = Integer("dropout_threshold");
    p.keep_scale = Attribute<float>(attributes_, "keep_scale");
    p.reproducible = Integer("reproducible");

    p.query = query.untyped_data();
    p.key = Data<void>(arguments_[kKey]);
    p.value = Data<void>(arguments_[kValue]);
    p.bias = Data<void>(arguments_[kBias]);
    p.mask = Data<uint8_t>(arguments_[kMask]);
    p.bias_layout = Layout(arguments_[kBias], p);
    p.mask_layout = Layout(arguments_[kMask], p);
    p.sinks = Data<float>(arguments_[kSinks]);
    p.alibi_slopes = Data<float>(arguments_[kAlibiSlopes]);
    p.scales = Data<float>(arguments_[kScale]);
    p.dropout_seeds = Data<uint32_t>(arguments_[kDropoutSeeds]);
    p.query_lengths = Data<int32_t>(arguments_[kQueryLengths]);
    p.key_lengths = Data<int32_t>(arguments_[kKeyLengths]);
    p.offsets = Data<int32_t>(arguments_[kOffsets]);
    p.offset_per_query = p.offsets && arguments_[kOffsets]->dimensions().back() > 1;
    p.query_segments = Data<int32_t>(arguments_[kQuerySegments]);
    p.key_segments = Data<int32_t>(arguments_[kKeySegments]);

    if ((p.page_table = Data<int32_t>(arguments_[kPageTable]))) {
      p.page_size = Integer("page_size");
      p.pages = p.keys / p.page_size;
      p.keys = arguments_[kPageTable]->dimensions().back() * p.page_size;
    }
    p.scratch = Data<void>(scratch);
    p.scratch_bytes = scratch ? scratch->size_bytes() : 0;
    return p;
  }

  const ffi::Dictionary& attributes_;
  std::array<Slot, kArguments> arguments_;
  std::array<Slot, 7> results_;  // the fields of Outputs or of Gradients, then the scratch
};

}  // namespace jaxflash
