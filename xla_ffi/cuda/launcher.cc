#include "cuda/launcher.h"

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>
#include <sstream>

#include "call.h"

namespace jaxflash::cuda {
namespace {

// A map that threads share. A value is made once, and outside the lock: loading code may wait for the device, whose
// running collective may in turn wait for a launch by another device's thread.
template <typename Key, typename Value>
class Cache {
 public:
  template <typename Make>
  Value Get(const Key& key, Make make) {
    std::unique_lock lock(mutex_);
    Entry& entry = entries_[key];
    lock.unlock();
    std::lock_guard entry_lock(entry.mutex);
    if (!entry.value) entry.value = make();
    return *entry.value;
  }

 private:
  struct Entry {
    std::mutex mutex;
    std::optional<Value> value;
  };
  std::mutex mutex_;
  std::map<Key, Entry> entries_;
};

int DeviceAttribute(CUdevice device, CUdevice_attribute attribute) {
  int value;
  JAXFLASH_DRIVER(cuDeviceGetAttribute, &value, attribute, device);
  return value;
}

Function LoadFunction(CUmodule module, const char* name, CUdevice device) {
  Function function;
  int static_bytes;
  JAXFLASH_DRIVER(cuModuleGetFunction, &function.handle, module, name);
  JAXFLASH_DRIVER(cuFuncGetAttribute, &function.threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function.handle);
  JAXFLASH_DRIVER(cuFuncGetAttribute, &static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function.handle);
  JAXFLASH_DRIVER(cuFuncSetAttribute, function.handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                  DeviceAttribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) - static_bytes);
  return function;
}

}  // namespace

Launcher::Launcher(CUstream stream, const ffi::Dictionary& attributes) : stream_(stream), attributes_(attributes) {
  CUcontext context;
  JAXFLASH_DRIVER(cuStreamGetCtx, stream, &context);
  JAXFLASH_DRIVER(cuCtxSetCurrent, context);
  JAXFLASH_DRIVER(cuCtxGetId, context, &context_);
  JAXFLASH_DRIVER(cuCtxGetDevice, &device_);
  multiprocessors_ = DeviceAttribute(device_, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  const int architecture = 10 * DeviceAttribute(device_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                           DeviceAttribute(device_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (architecture != Setting("architecture")) {
    throw std::invalid_argument("this call was compiled for sm_" + std::to_string(Setting("architecture")) +
                                " but runs on sm_" + std::to_string(architecture) +
                                "; set JAXFLASH_CUDA_ARCH to match");
  }
}

bool Launcher::HasProgram(const std::string& role) const { return attributes_.contains(role + "_cubin"); }

int64_t Launcher::Setting(const std::string& name) const { return Attribute<int64_t>(attributes_, name); }

std::string_view Launcher::Text(const std::string& name) const {
  return Attribute<std::string_view>(attributes_, name);
}

void* Launcher::Section(const Problem& problem, const std::string& name, size_t needed) const {
  if (!attributes_.contains(name + "_at")) return nullptr;
  const size_t units = problem.batch * problem.kv_heads, begin = Setting(name + "_at") * units;
  const size_t end = std::min(Setting(name + "_until") * units, problem.scratch_bytes);
  if (begin + needed > end) {
    throw std::invalid_argument("the scratch for " + name + " must hold " + std::to_string(needed) +
                                " bytes, but holds " + std::to_string(end - std::min(begin, end)));
  }
  return static_cast<char*>(problem.scratch) + begin;
}

void Launcher::Zero(void* memory, size_t bytes) const {
  JAXFLASH_DRIVER(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(memory), 0, bytes, stream_);
}

CUmodule Launcher::Module(const std::string& role) const {
  static auto& modules = *new Cache<std::pair<unsigned long long, int64_t>, CUmodule>;
  return modules.Get({context_, Setting(role + "_digest")}, [&] {
    const std::string aligned(Text(role + "_cubin"));
    CUmodule module;
    JAXFLASH_DRIVER(cuModuleLoadData, &module, aligned.data());
    return module;
  });
}

Function Launcher::Loaded(const std::string& role, const std::string& name) const {
  static auto& functions = *new Cache<std::pair<CUmodule, std::string>, Function>;
  try {
    const CUmodule module = Module(role);
    return functions.Get({module, name}, [&] { return LoadFunction(module, name.c_str(), device_); });
  } catch (const std::runtime_error& error) {
    // The usual cause is a full card, which the driver's message does not name.
    size_t free_bytes, all_bytes;
    JAXFLASH_DRIVER(cuMemGetInfo, &free_bytes, &all_bytes);
    throw std::runtime_error("the kernel " + name + " could not be loaded, with " + std::to_string(free_bytes >> 20) +
                             " MiB of the GPU's memory free: " + error.what());
  }
}

void Launcher::LoadPrograms() const {
  std::istringstream roles{std::string(Text("roles"))};
  for (std::string role; roles >> role;) {
    std::istringstream names{std::string(Text(role + "_kernels"))};
    for (std::string name; names >> name;) Loaded(role, name);
  }
}

void Launcher::LaunchWith(const Kernel& kernel, int64_t blocks, int shared_bytes, void** arguments) const {
  if (blocks > std::numeric_limits<int32_t>::max()) throw std::invalid_argument("the call is too large for one grid");
  const Function function = Loaded(kernel.role, kernel.name);
  CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  early.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{static_cast<unsigned>(blocks), 1, 1, static_cast<unsigned>(function.threads), 1, 1};
  config.sharedMemBytes = shared_bytes;
  config.hStream = stream_;
  config.attrs = &early;
  config.numAttrs = kernel.starts_early && Setting("architecture") >= 90;
  JAXFLASH_DRIVER(cuLaunchKernelEx, &config, function.handle, arguments, nullptr);
}

}  // namespace jaxflash::cuda
