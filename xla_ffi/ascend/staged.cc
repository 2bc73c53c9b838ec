#include "staged.h"

#include "call.h"
#include "operators.h"

namespace jaxflash::ascend {
namespace {

struct AttributeReader {
  const ffi::Dictionary& attributes;

  template <typename Number>
  void operator()(const char* name, Number& field) const {
    field = Attribute<Number>(attributes, name);
  }
  void operator()(const char* name, std::string& field) const { field = Attribute<std::string_view>(attributes, name); }
  void operator()(const char* name, Integers& field) const {
    const auto values = Attribute<ffi::Span<const int64_t>>(attributes, name);
    field.assign(values.begin(), values.end());
  }
};

Integers ShapeOf(const ffi::AnyBuffer& buffer) { return {buffer.dimensions().begin(), buffer.dimensions().end()}; }

ffi::Error Stage(int32_t host_device, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
  return Guarded([&] {
    OperatorCall call = ReadCall(AttributeReader{attributes});
    // The plugin names its NPU. Otherwise the host devices take the NPUs in turn.
    Npu& npu = Npu::Get(attributes.contains("npu") ? Attribute<int64_t>(attributes, "npu")
                                                   : host_device % cann().device_count);
    std::vector<Array> arrays;
    for (size_t index = 0; index < arguments.size(); ++index) {
      const ffi::AnyBuffer argument = arguments.get<ffi::AnyBuffer>(index).value();
      arrays.push_back({Allocation::FromHost(npu, argument.untyped_data(), argument.size_bytes()), ShapeOf(argument)});
    }
    for (size_t index = 0; index < results.size(); ++index) {
      const ffi::AnyBuffer result = *results.get<ffi::AnyBuffer>(index).value();
      arrays.push_back({std::make_shared<Allocation>(npu, result.size_bytes()), ShapeOf(result)});
    }
    Run(npu, std::move(call), arrays);
    for (size_t index = 0; index < results.size(); ++index)
      arrays[arguments.size() + index].memory->ToHost(results.get<ffi::AnyBuffer>(index).value()->untyped_data());
  });
}

XLA_FFI_DEFINE_HANDLER(kHandler, Stage,
                       ffi::Ffi::Bind().Ctx<ffi::DeviceOrdinal>().RemainingArgs().RemainingRets().Attrs());

}  // namespace

void* StagedHandler() { return reinterpret_cast<void*>(kHandler); }

}  // namespace jaxflash::ascend
