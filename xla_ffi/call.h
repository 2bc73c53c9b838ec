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

#include "abi.h"
#include "problem.h"
#include "xla/ffi/api/ffi.h"

namespace jaxflash {

namespace ffi = xla::ffi;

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
    size_t next = 0;
    for (int32_t slot : Slots("arguments")) slots_.at(slot) = arguments.get<ffi::AnyBuffer>(next++).value();
    next = 0;
    for (int32_t slot : Slots("results")) slots_.at(slot) = *results.get<ffi::AnyBuffer>(next++).value();
  }

  ForwardProblem Forward() const { return {Common(), Arrays<OutputArrays>()}; }

  BackwardProblem Backward() const {
    const Slot& d_bias = slots_[slot::d_bias];
    return {Common(), Arrays<OutputArrays>(), Arrays<CotangentArrays>(), Arrays<GradientArrays>(),
            d_bias ? TypeOf(*d_bias) : DType::kFloat32};
  }

 private:
  using Slot = std::optional<ffi::AnyBuffer>;

  ffi::Span<const int32_t> Slots(std::string_view name) const {
    return Attribute<ffi::Span<const int32_t>>(attributes_, name);
  }

  void* Data(int slot) const { return slots_[slot] ? slots_[slot]->untyped_data() : nullptr; }

  template <typename Group>
  Group Arrays() const {
    Group group{};
    ForEach(group, [&]<typename T>(T*& array, int slot) { array = static_cast<T*>(Data(slot)); });
    return group;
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
      case ffi::S32:
        return DType::kInt32;
      case ffi::F8E4M3FN:
        return DType::kFloat8E4M3;
      case ffi::F8E5M2:
        return DType::kFloat8E5M2;
      case ffi::S8:
        return DType::kInt8;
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

  // The array's last `inner_axes` are queries and keys, or keys alone. Whatever else is not batch is heads.
  Broadcast Layout(const Slot& slot, int inner_axes, const Problem& problem) const {
    if (!slot) return {};
    const auto shape = slot->dimensions();
    const int64_t rank = shape.size(), batch_rank = Integer("batch_rank");
    Broadcast layout;
    layout.rows = inner_axes == 2 ? shape[rank - 2] : 1;
    layout.columns = shape[rank - 1];
    int64_t heads = slot->element_count() / (layout.rows * layout.columns);
    for (int64_t axis = 0; axis < batch_rank; ++axis) heads /= BatchSize(slot, axis);

    int64_t dense = 1;
    const auto stride = [&](int64_t size, int64_t full_size) {
      const int64_t step = size == full_size && size > 1 ? dense : 0;
      dense *= size;
      return step;
    };
    layout.key_stride = stride(layout.columns, layout.columns);
    layout.query_stride = stride(layout.rows, layout.rows);
    layout.head_stride = stride(heads, problem.heads);
    for (int64_t axis = batch_rank - 1; axis >= 0; --axis) {
      const int64_t full = BatchSize(slots_[slot::query], axis), step = stride(BatchSize(slot, axis), full);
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

  // The steps leave out the heads, whose number partitioning may change.
  PoolLayout Pool(int64_t heads) const {
    const int64_t run = Integer("head_step");
    const auto stride = [&](std::string_view name) { return Integer(name) * (Integer(name) >= run ? heads : 1); };
    return {Integer("layers"),  Integer("pages"), stride("layer_step"), stride("page_step"), stride("slot_step"), run,
            stride("side_step")};
  }

  Problem Common() const {
    const ffi::AnyBuffer& query = *slots_[slot::query];
    Problem p{Arrays<OperandArrays>()};
    static_cast<TangentArrays&>(p) = Arrays<TangentArrays>();
    p.batch = 1;
    for (int64_t axis = Integer("batch_rank") - 1; axis >= 0; --axis) p.batch *= BatchSize(slots_[slot::query], axis);
    p.queries = Integer("queries");
    p.keys = Integer("keys");
    p.head_size = Integer("head_size");
    p.value_size = Integer("value_size");
    p.heads = query.element_count() / (p.batch * p.queries * p.head_size);
    p.kv_heads = p.heads / Integer("group");
    p.dtype = TypeOf(query);
    p.key_dtype = TypeOf(*slots_[slot::key]);

    ForEach(static_cast<StaticOptions&>(p), [&]<typename T>(T& option, const char* name) {
      option = Attribute<std::conditional_t<std::is_same_v<T, float>, float, int64_t>>(attributes_, name);
    });
    ForEachLayout(p,
                  [&](Broadcast& layout, int slot, int inner_axes) { layout = Layout(slots_[slot], inner_axes, p); });
    p.offset_per_query = p.offsets && slots_[slot::offsets]->dimensions().back() > 1;
    p.sequences = p.query_starts ? slots_[slot::query_starts]->dimensions().back() - 1 : 1;
    p.draft_width = p.draft_mask ? slots_[slot::draft_mask]->dimensions().back() : 0;
    p.value_row_size = p.page_table ? Integer("value_row_size") : p.value_size;
    if (p.page_table) p.pool = Pool(p.kv_heads);
    p.scratch = Data(slot::scratch);
    p.scratch_bytes = p.scratch ? slots_[slot::scratch]->size_bytes() : 0;
    return p;
  }

  const ffi::Dictionary& attributes_;
  std::array<Slot, slot::scratch + 1> slots_;
};

}  // namespace jaxflash
