// The client, its devices and their memories.
#include "objects.h"

namespace jaxflash::ascend::pjrt {
namespace {

constexpr std::string_view kPlatform = "jaxflash_ascend";

constexpr Memory_FunctionTable kMemoryFunctions{
    {sizeof(Memory_FunctionTable), nullptr},
    sizeof(Memory::vtable),
    [](Memory* memory, const void* key) -> void* {
      const auto found = memory->user_data.find(key);
      return found == memory->user_data.end() ? nullptr : found->second.get();
    },
    [](Memory* memory, const void* key, void* data, void (*destroy)(void*)) {
      memory->user_data[key] = std::shared_ptr<void>(data, destroy ? destroy : +[](void*) {});
    },
};

Device* Find(const Client& client, int ordinal) {
  if (ordinal < 0 || ordinal >= std::ssize(client.devices))
    throw std::invalid_argument("there is no NPU " + std::to_string(ordinal));
  return client.devices[ordinal];
}

void ServeClient(Api& api) {
  Serve<Client_Create>(api, [](auto& args) {
    auto client = std::make_unique<Client>();
    for (int ordinal = 0; ordinal < cann().device_count; ++ordinal) {
      Device& device = client->own_devices.emplace_back(ordinal);
      client->devices.push_back(&device);
      client->memories.push_back(device.memory);
    }
    args.client = client.release();
  });
  Serve<Client_Destroy>(api, [](auto& args) { delete args.client; });
  Serve<Client_PlatformName>(api, [](auto& args) { Lend(kPlatform, args.platform_name, args.platform_name_size); });
  Serve<Client_PlatformVersion>(
      api, [](auto& args) { Lend(cann().chip, args.platform_version, args.platform_version_size); });
  Serve<Client_ProcessIndex>(api, [](auto& args) { args.process_index = 0; });
  Serve<Client_UpdateGlobalProcessInfo>(api, [](auto&) {});
  Serve<Client_Devices>(api, [](auto& args) { Lend(args.client->devices, args.devices, args.num_devices); });
  Serve<Client_AddressableDevices>(
      api, [](auto& args) { Lend(args.client->devices, args.addressable_devices, args.num_addressable_devices); });
  Serve<Client_AddressableMemories>(
      api, [](auto& args) { Lend(args.client->memories, args.addressable_memories, args.num_addressable_memories); });
  Serve<Client_LookupDevice>(api, [](auto& args) { args.device = Find(*args.client, args.id); });
  Serve<Client_LookupAddressableDevice>(
      api, [](auto& args) { args.addressable_device = Find(*args.client, args.local_hardware_id); });
  Serve<Client_DefaultDeviceAssignment>(api, [](auto& args) {
    for (size_t index = 0; index < args.default_assignment_size; ++index)
      args.default_assignment[index] = Find(*args.client, index)->ordinal;
  });
}

void ServeDescriptions(Api& api) {
  Serve<Device_GetDescription>(api, [](auto& args) { args.device_description = args.device; });
  Serve<DeviceDescription_Id>(api, [](auto& args) { args.id = args.device_description->ordinal; });
  Serve<DeviceDescription_ProcessIndex>(api, [](auto& args) { args.process_index = 0; });
  Serve<DeviceDescription_Attributes>(api, [](auto& args) {
    args.attributes = nullptr;
    args.num_attributes = 0;
  });
  Serve<DeviceDescription_Kind>(api, [](auto& args) { Lend(cann().chip, args.device_kind, args.device_kind_size); });
  Serve<DeviceDescription_DebugString>(
      api, [](auto& args) { Lend(args.device_description->name, args.debug_string, args.debug_string_size); });
  Serve<DeviceDescription_ToString>(
      api, [](auto& args) { Lend(args.device_description->name, args.to_string, args.to_string_size); });
  Serve<Device_IsAddressable>(api, [](auto& args) { args.is_addressable = true; });
  Serve<Device_LocalHardwareId>(api, [](auto& args) { args.local_hardware_id = args.device->ordinal; });
  Serve<Device_GetAttributes>(api, [](auto& args) {
    args.attributes = nullptr;
    args.num_attributes = 0;
    args.device_attributes = nullptr;
    args.attributes_deleter = [](void*) {};
  });
}

void ServeMemories(Api& api) {
  Serve<Device_DefaultMemory>(api, [](auto& args) { args.memory = args.device->memory; });
  Serve<Device_AddressableMemories>(api, [](auto& args) {
    args.memories = &args.device->memory;
    args.num_memories = 1;
  });
  Serve<Memory_AddressableByDevices>(api, [](auto& args) {
    args.devices = &args.memory->device;
    args.num_devices = 1;
  });
  Serve<Memory_Id>(api, [](auto& args) { args.id = args.memory->device->ordinal; });
  Serve<Memory_Kind>(api, [](auto& args) { Lend(kMemoryKind, args.kind, args.kind_size); });
  Serve<Memory_Kind_Id>(api, [](auto& args) { args.kind_id = 0; });
  Serve<Memory_DebugString>(
      api, [](auto& args) { Lend(args.memory->device->name, args.debug_string, args.debug_string_size); });
  Serve<Memory_ToString>(api, [](auto& args) { Lend(args.memory->device->name, args.to_string, args.to_string_size); });
}

}  // namespace

Device::Device(int ordinal)
    : ordinal(ordinal),
      name("AscendDevice(id=" + std::to_string(ordinal) + ")"),
      own_memory{&kMemoryFunctions, this, {}} {}

void ServeDevices(Api& api) {
  ServeClient(api);
  ServeDescriptions(api);
  ServeMemories(api);
}

}  // namespace jaxflash::ascend::pjrt
