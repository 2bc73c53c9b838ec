// Launches the kernels that travel in one custom call. jaxflash/backends/cuda/launch.py is the other end.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "cuda/driver.h"
#include "problem.h"

namespace xla::ffi {
class Dictionary;
}

namespace jaxflash::cuda {

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A kernel, named by the role of its program in this call and by its own name in that program.
struct Kernel {
  std::string role;
  const char* name;
  bool starts_early = false;  // see kernels/ptx/overlap.cuh
};

struct Function {
  CUfunction handle;
  int threads;
};

class Launcher {
 public:
  // Checks that the call was compiled for the current device.
  Launcher(CUstream stream, const xla::ffi::Dictionary& attributes);

  // Loads every kernel of the call's programs onto the current device. CUDA would wait until each one's first launch.
  void LoadPrograms() const;

  bool HasProgram(const std::string& role) const;
  int64_t Setting(const std::string& name) const;
  std::string_view Text(const std::string& name) const;
  int multiprocessors() const { return multiprocessors_; }

  // A named section of the scratch, or null if the call has none of that name. Throws unless it holds `count` of T.
  template <typename T>
  T* Scratch(const Problem& problem, const std::string& name, int64_t count) const {
    return static_cast<T*>(Section(problem, name, count * sizeof(T)));
  }

  void Zero(void* memory, size_t bytes) const;

  // Blocks have as many threads as the kernel's launch bounds say.
  template <typename... Arguments>
  void Launch(const Kernel& kernel, int64_t blocks, int shared_bytes, const Arguments&... arguments) const {
    const void* pointers[] = {&arguments...};
    LaunchWith(kernel, blocks, shared_bytes, const_cast<void**>(pointers));
  }

 private:
  void* Section(const Problem& problem, const std::string& name, size_t needed) const;
  Function Loaded(const std::string& role, const std::string& name) const;
  void LaunchWith(const Kernel& kernel, int64_t blocks, int shared_bytes, void** arguments) const;
  CUmodule Module(const std::string& role) const;

  CUstream stream_;
  const xla::ffi::Dictionary& attributes_;
  CUdevice device_;
  unsigned long long context_;
  int multiprocessors_;
};

}  // namespace jaxflash::cuda
