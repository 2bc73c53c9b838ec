// The part of the PJRT C API, version 0.115, that the plugin serves. jaxlib ships no header for it.
//
// `X` below is that API's `PJRT_X`, or `PJRT_X_Args` where it derives from Slot. An Args struct may stop before the
// real one does. tests/backends/ascend/test_headers.py compares every slot, offset, size and value with OpenXLA's
// header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxflash::ascend::pjrt {

inline constexpr int kMajorVersion = 0, kMinorVersion = 115, kSlots = 138;

// The plugin's own objects, defined in objects.h.
struct Error;
struct Event;
struct Client;
struct Device;
struct Memory;
struct Buffer;
struct Executable;

struct Header {
  size_t struct_size;
  void* extension_start;
};

template <int Index>
struct Slot : Header {
  static constexpr int kSlot = Index;
};

// clang-format off
enum class Error_Code { INVALID_ARGUMENT = 3, UNIMPLEMENTED = 12, INTERNAL = 13 };
enum class NamedValue_Type { kInt64List = 2 };
enum class Buffer_MemoryLayout_Type { Tiled = 0 };
enum class Buffer_Type { PRED = 1, S8 = 2, S16 = 3, S32 = 4, S64 = 5, U8 = 6, U16 = 7, U32 = 8, U64 = 9, F16 = 10,
                         F32 = 11, F64 = 12, BF16 = 13, C64 = 14, C128 = 15, F8E5M2 = 16, F8E4M3FN = 17 };

struct Api_Version : Header { int major_version; int minor_version; };
struct Api : Header { Api_Version pjrt_api_version; void* functions[kSlots]; };
struct NamedValue : Header { const char* name; size_t name_size; NamedValue_Type type; const int64_t* int64_array_value;
                             size_t value_size; };
struct Program : Header { char* code; size_t code_size; const char* format; size_t format_size; };
struct LogicalDeviceIds { int replica; int partition; };
struct Buffer_MemoryLayout_Tiled : Header { const int64_t* minor_to_major; size_t minor_to_major_size;
                                            const int64_t* tile_dims; const size_t* tile_dim_sizes; size_t num_tiles; };
struct Buffer_MemoryLayout : Header { Buffer_MemoryLayout_Tiled tiled; Buffer_MemoryLayout_Type type; };
struct Error_FunctionTable { size_t struct_size; size_t instance_size; void* extension_start; void (*destroy)(Error*);
                             void (*message)(const Error*, const char**, size_t*); Error_Code (*get_code)(const Error*);
                             void (*for_each_payload)(const Error*, void*, void*); };
struct Memory_FunctionTable : Header { size_t instance_struct_size; void* (*get_user_data)(Memory*, const void*);
                                       void (*set_user_data)(Memory*, const void*, void*, void (*)(void*)); };

struct Error_Destroy : Slot<0> { Error* error; };
struct Error_Message : Slot<1> { const Error* error; const char* message; size_t message_size; };
struct Error_GetCode : Slot<2> { const Error* error; Error_Code code; };
struct Error_ForEachPayload : Slot<132> {};
struct Plugin_Initialize : Slot<3> {};
struct Plugin_Attributes : Slot<4> { const NamedValue* attributes; size_t num_attributes; };
struct Event_Destroy : Slot<5> { Event* event; };
struct Event_IsReady : Slot<6> { Event* event; bool is_ready; };
struct Event_Error : Slot<7> {};
struct Event_Await : Slot<8> {};
struct Event_OnReady : Slot<9> { Event* event; void (*callback)(Error*, void*); void* user_arg; };

struct Client_Create : Slot<10> { const NamedValue* create_options; size_t num_options; void* kv_get_callback;
                                  void* kv_get_user_arg; void* kv_put_callback; void* kv_put_user_arg; Client* client; };
struct Client_Destroy : Slot<11> { Client* client; };
struct Client_PlatformName : Slot<12> { Client* client; const char* platform_name; size_t platform_name_size; };
struct Client_ProcessIndex : Slot<13> { Client* client; int process_index; };
struct Client_PlatformVersion : Slot<14> { Client* client; const char* platform_version; size_t platform_version_size; };
struct Client_Devices : Slot<15> { Client* client; Device* const* devices; size_t num_devices; };
struct Client_AddressableDevices : Slot<16> { Client* client; Device* const* addressable_devices;
                                              size_t num_addressable_devices; };
struct Client_LookupDevice : Slot<17> { Client* client; int id; Device* device; };
struct Client_LookupAddressableDevice : Slot<18> { Client* client; int local_hardware_id; Device* addressable_device; };
struct Client_AddressableMemories : Slot<19> { Client* client; Memory* const* addressable_memories;
                                               size_t num_addressable_memories; };
struct Client_Compile : Slot<20> { Client* client; const Program* program; const char* compile_options;
                                   size_t compile_options_size; Executable* executable; };
struct Client_DefaultDeviceAssignment : Slot<21> { Client* client; int num_replicas; int num_partitions;
                                                   size_t default_assignment_size; int* default_assignment; };
struct Client_BufferFromHostBuffer : Slot<22> { Client* client; const void* data; Buffer_Type type; const int64_t* dims;
                                                size_t num_dims; const int64_t* byte_strides; size_t num_byte_strides;
                                                int host_buffer_semantics; Device* device; Memory* memory;
                                                Buffer_MemoryLayout* device_layout; Event* done_with_host_buffer;
                                                Buffer* buffer; };
struct Client_UpdateGlobalProcessInfo : Slot<113> {};

struct DeviceDescription_Id : Slot<23> { Device* device_description; int id; };
struct DeviceDescription_ProcessIndex : Slot<24> { Device* device_description; int process_index; };
struct DeviceDescription_Attributes : Slot<25> { Device* device_description; size_t num_attributes;
                                                 const NamedValue* attributes; };
struct DeviceDescription_Kind : Slot<26> { Device* device_description; const char* device_kind; size_t device_kind_size; };
struct DeviceDescription_DebugString : Slot<27> { Device* device_description; const char* debug_string;
                                                  size_t debug_string_size; };
struct DeviceDescription_ToString : Slot<28> { Device* device_description; const char* to_string; size_t to_string_size; };
struct Device_GetDescription : Slot<29> { Device* device; Device* device_description; };
struct Device_IsAddressable : Slot<30> { Device* device; bool is_addressable; };
struct Device_LocalHardwareId : Slot<31> { Device* device; int local_hardware_id; };
struct Device_AddressableMemories : Slot<32> { Device* device; Memory* const* memories; size_t num_memories; };
struct Device_DefaultMemory : Slot<33> { Device* device; Memory* memory; };
struct Device_GetAttributes : Slot<128> { Device* device; const NamedValue* attributes; size_t num_attributes;
                                          void* device_attributes; void (*attributes_deleter)(void*); };

struct Memory_Id : Slot<35> { Memory* memory; int id; };
struct Memory_Kind : Slot<36> { Memory* memory; const char* kind; size_t kind_size; };
struct Memory_DebugString : Slot<37> { Memory* memory; const char* debug_string; size_t debug_string_size; };
struct Memory_ToString : Slot<38> { Memory* memory; const char* to_string; size_t to_string_size; };
struct Memory_AddressableByDevices : Slot<39> { Memory* memory; Device* const* devices; size_t num_devices; };
struct Memory_Kind_Id : Slot<97> { Memory* memory; int kind_id; };

struct Executable_Destroy : Slot<40> { Executable* executable; };
struct Executable_Name : Slot<41> { Executable* executable; const char* executable_name; size_t executable_name_size; };
struct Executable_NumReplicas : Slot<42> { Executable* executable; size_t num_replicas; };
struct Executable_NumPartitions : Slot<43> { Executable* executable; size_t num_partitions; };
struct Executable_NumOutputs : Slot<44> { Executable* executable; size_t num_outputs; };
struct Executable_SizeOfGeneratedCodeInBytes : Slot<45> { Executable* executable; int64_t size_in_bytes; };
struct Executable_OutputMemoryKinds : Slot<47> { Executable* executable; size_t num_outputs;
                                                 const char* const* memory_kinds; const size_t* memory_kind_sizes; };
struct Executable_OptimizedProgram : Slot<48> { Executable* executable; Program* program; };
struct Executable_OutputElementTypes : Slot<90> { Executable* executable; const Buffer_Type* output_types;
                                                  size_t num_output_types; };
struct Executable_OutputDimensions : Slot<91> { Executable* executable; size_t num_outputs; const int64_t* dims;
                                                const size_t* dim_sizes; };
struct LoadedExecutable_Destroy : Slot<50> { Executable* executable; };
struct LoadedExecutable_GetExecutable : Slot<51> { Executable* loaded_executable; Executable* executable; };
struct LoadedExecutable_AddressableDevices : Slot<52> { Executable* executable; Device* const* addressable_devices;
                                                        size_t num_addressable_devices; };
struct LoadedExecutable_Execute : Slot<55> { Executable* executable; void* options; Buffer* const* const* argument_lists;
                                             size_t num_devices; size_t num_args; Buffer** const* output_lists;
                                             Event** device_complete_events; Device* execute_device; };
struct LoadedExecutable_GetDeviceAssignment : Slot<117> { Executable* executable; const char* serialized_bytes;
                                                          size_t serialized_bytes_size; void* serialized_device_assignment;
                                                          void (*serialized_device_assignment_deleter)(void*); };
struct LoadedExecutable_AddressableDeviceLogicalIds : Slot<130> { Executable* executable;
                                                                  const LogicalDeviceIds* addressable_device_logical_ids;
                                                                  size_t num_addressable_device_logical_ids; };

struct Buffer_Destroy : Slot<58> { Buffer* buffer; };
struct Buffer_ElementType : Slot<59> { Buffer* buffer; Buffer_Type type; };
struct Buffer_Dimensions : Slot<60> { Buffer* buffer; const int64_t* dims; size_t num_dims; };
struct Buffer_UnpaddedDimensions : Slot<61> { Buffer* buffer; const int64_t* unpadded_dims; size_t num_dims; };
struct Buffer_DynamicDimensionIndices : Slot<62> { Buffer* buffer; const size_t* dynamic_dim_indices;
                                                   size_t num_dynamic_dims; };
struct Buffer_OnDeviceSizeInBytes : Slot<64> { Buffer* buffer; size_t on_device_size_in_bytes; };
struct Buffer_Device : Slot<65> { Buffer* buffer; Device* device; };
struct Buffer_Memory : Slot<66> { Buffer* buffer; Memory* memory; };
struct Buffer_Delete : Slot<67> { Buffer* buffer; };
struct Buffer_IsDeleted : Slot<68> { Buffer* buffer; bool is_deleted; };
struct Buffer_ToHostBuffer : Slot<70> { Buffer* src; Buffer_MemoryLayout* host_layout; void* dst; size_t dst_size;
                                        Event* event; };
struct Buffer_IsOnCpu : Slot<71> { Buffer* buffer; bool is_on_cpu; };
struct Buffer_ReadyEvent : Slot<72> { Buffer* buffer; Event* event; };
struct Buffer_CopyToMemory : Slot<92> { Buffer* buffer; Memory* dst_memory; Buffer* dst_buffer; };
// clang-format on

}  // namespace jaxflash::ascend::pjrt
