// The table itself, with errors, events and the plugin's attributes.
#include <utility>

#include "objects.h"

namespace jaxflash::ascend {
namespace pjrt {
namespace {

constexpr Error_FunctionTable kErrorFunctions{
    .struct_size = sizeof(Error_FunctionTable),
    .instance_size = sizeof(Error::vtable),
    .extension_start = nullptr,
    .destroy = [](Error* error) { delete error; },
    .message = [](const Error* error, const char** data, size_t* size) { Lend(error->message, *data, *size); },
    .get_code = [](const Error* error) { return error->code; },
    .for_each_payload = [](const Error*, void*, void*) {},
};

Error* Unimplemented(Header*) {
  return NewError(Error_Code::UNIMPLEMENTED, "the platform jaxflash_ascend does not offer this");
}

void ServeErrorsAndEvents(Api& api) {
  Serve<Error_Destroy>(api, [](auto& args) { delete args.error; });
  Serve<Error_Message>(api, [](auto& args) { Lend(args.error->message, args.message, args.message_size); });
  Serve<Error_GetCode>(api, [](auto& args) { args.code = args.error->code; });
  Serve<Error_ForEachPayload>(api, [](auto&) {});
  Serve<Event_Destroy>(api, [](auto& args) { delete args.event; });
  Serve<Event_IsReady>(api, [](auto& args) { args.is_ready = true; });
  Serve<Event_Error>(api, [](auto&) {});
  Serve<Event_Await>(api, [](auto&) {});
  Serve<Event_OnReady>(api, [](auto& args) { args.callback(nullptr, args.user_arg); });
}

void ServeAttributes(Api& api, Integers stablehlo_version) {
  static const Integers version = std::move(stablehlo_version);
  static constexpr std::string_view kName = "stablehlo_current_version";
  static const NamedValue attribute{{sizeof(NamedValue), nullptr}, kName.data(),   kName.size(),
                                    NamedValue_Type::kInt64List,   version.data(), version.size()};
  Serve<Plugin_Initialize>(api, [](auto&) {});
  Serve<Plugin_Attributes>(api, [](auto& args) {
    args.attributes = &attribute;
    args.num_attributes = 1;
  });
}

}  // namespace

Error* NewError(Error_Code code, std::string message) {
  return new Error{&kErrorFunctions, code, "jaxflash: " + std::move(message)};
}

}  // namespace pjrt

const pjrt::Api* CreatePlugin(Compiler compiler, Integers stablehlo_version) {
  using namespace pjrt;
  static Api api{{sizeof(Api), nullptr}, {{sizeof(Api_Version), nullptr}, kMajorVersion, kMinorVersion}, {}};
  for (void*& function : api.functions) function = reinterpret_cast<void*>(Unimplemented);
  ServeErrorsAndEvents(api);
  ServeAttributes(api, std::move(stablehlo_version));
  ServeDevices(api);
  ServeBuffers(api);
  ServeExecutables(api, std::move(compiler));
  return &api;
}

}  // namespace jaxflash::ascend
