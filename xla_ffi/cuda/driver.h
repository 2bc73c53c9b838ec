// The CUDA driver, opened at run time so that the module loads on machines that have none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace jaxflash::cuda {

inline void* DriverSymbol(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("the NVIDIA driver (libcuda.so.1) could not be opened");
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string("the NVIDIA driver is too old: it lacks ") + name);
  return symbol;
}

inline void CheckDriver(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const char* message = nullptr;
  reinterpret_cast<decltype(&cuGetErrorString)>(DriverSymbol("cuGetErrorString"))(status, &message);
  throw std::runtime_error(std::string(call) + " failed: " + (message ? message : std::to_string(status).c_str()));
}

// Two levels, so that cuda.h's macros add their version suffix before the name becomes a string.
#define JAXFLASH_DRIVER(name, ...) JAXFLASH_DRIVER_VERSIONED(name, __VA_ARGS__)
#define JAXFLASH_DRIVER_VERSIONED(name, ...)                                                           \
  do {                                                                                                 \
    static const auto call = reinterpret_cast<decltype(&name)>(::jaxflash::cuda::DriverSymbol(#name)); \
    ::jaxflash::cuda::CheckDriver(call(__VA_ARGS__), #name);                                           \
  } while (false)

}  // namespace jaxflash::cuda
