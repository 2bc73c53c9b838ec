// The objects behind PJRT's handles, and the means by which the plugin's files fill its table.
#pragma once

#include <deque>
#include <map>

#include "plugin.h"

namespace jaxflash::ascend::pjrt {

inline constexpr std::string_view kMemoryKind = "device";

struct Error {
  const Error_FunctionTable* vtable;
  Error_Code code;
  std::string message;
};

// All work is finished before the function that started it returns, so events are born ready.
struct Event {};

struct Memory {
  const Memory_FunctionTable* vtable;
  Device* device;
  std::map<const void*, std::shared_ptr<void>> user_data;
};

// Also serves as its own PJRT_DeviceDescription.
struct Device {
  explicit Device(int ordinal);

  int ordinal;
  std::string name;
  Memory own_memory;
  Memory* const memory = &own_memory;  // PJRT asks for lists of pointers, which here have one entry
};

struct Client {
  std::deque<Device> own_devices;
  std::vector<Device*> devices;
  std::vector<Memory*> memories;
};

// Arrays are dense, row-major and never change, so buffers may share an allocation.
class Buffer {
 public:
  Buffer(Device* device, Buffer_Type type, Integers shape, std::shared_ptr<Allocation> allocation)
      : device(device), type(type), shape(std::move(shape)), allocation_(std::move(allocation)) {}

  std::shared_ptr<Allocation> allocation() const {
    const std::lock_guard lock(mutex_);
    if (!allocation_) throw std::invalid_argument("the array has been deleted");
    return allocation_;
  }
  bool deleted() const {
    const std::lock_guard lock(mutex_);
    return !allocation_;
  }
  void Delete() {
    const std::lock_guard lock(mutex_);
    allocation_.reset();
  }

  Device* const device;
  const Buffer_Type type;
  const Integers shape;

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<Allocation> allocation_;
};

Error* NewError(Error_Code code, std::string message);

// Puts a lambda without captures into the slot of `Args`, turning its exceptions into PJRT errors.
template <typename Args, typename Body>
void Serve(Api& api, Body) {
  api.functions[Args::kSlot] = reinterpret_cast<void*>(+[](Args* args) -> Error* {
    try {
      Body{}(*args);
      return nullptr;
    } catch (const std::invalid_argument& error) {
      return NewError(Error_Code::INVALID_ARGUMENT, error.what());
    } catch (const std::exception& error) {
      return NewError(Error_Code::INTERNAL, error.what());
    }
  });
}

// Answers with a string or a vector that outlives the call.
template <typename Range, typename Pointer>
void Lend(const Range& range, Pointer& data, size_t& size) {
  data = range.data();
  size = range.size();
}

void ServeDevices(Api& api);
void ServeBuffers(Api& api);
void ServeExecutables(Api& api, Compiler compiler);

}  // namespace jaxflash::ascend::pjrt
