#include "cann.h"

#include <dlfcn.h>

#include <cstdlib>
#include <vector>

namespace jaxflash::ascend {
namespace {

// jax_plugins/jaxflash_ascend.py looks for the runtime in the same way.
void* Open(const char* library) {
  const char* folder = std::getenv("JAXFLASH_CANN_PATH");
  const std::string path = folder && *folder ? std::string(folder) + "/" + library : library;
  return dlopen(path.c_str(), RTLD_LAZY);
}

class Libraries {
 public:
  Libraries() {
    for (const char* name : {"libascendcl.so", "libnnopbase.so"}) {
      handles_.push_back(Open(name));
      if (!handles_.back()) throw std::runtime_error(std::string("CANN did not load: ") + dlerror());
    }
    // Releases keep the operators in the first of these, or split among the others.
    for (const char* name :
         {"libopapi.so", "libopapi_transformer.so", "libaclnn_ops_infer.so", "libaclnn_ops_train.so"}) {
      if (void* handle = Open(name))
        handles_.push_back(handle);
      else
        failures_ += (failures_.empty() ? "" : "; ") + std::string(dlerror());
    }
  }

  template <typename Signature>
  bool Resolve(acl::Function<Signature>& function) const {
    for (void* handle : handles_)
      if ((function.address = reinterpret_cast<Signature*>(dlsym(handle, function.name)))) return true;
    return false;
  }

  std::string Absence(const std::string& symbol) const {
    const std::string absence = "this installation of CANN has no " + symbol;
    return failures_.empty() ? absence : absence + " (these libraries did not load: " + failures_ + ")";
  }

 private:
  std::vector<void*> handles_;
  std::string failures_;
};

Cann Load() {
  const Libraries libraries;
  Cann loaded;
  const auto look_for = [&](auto& function) {
    if (!libraries.Resolve(function)) loaded.absences[function.name] = libraries.Absence(function.name);
  };
#define JAXFLASH_REQUIRE(symbol, ...) \
  if (!libraries.Resolve(loaded.symbol)) throw std::runtime_error(libraries.Absence(#symbol));
#define JAXFLASH_LOOK_FOR(symbol, ...) look_for(loaded.symbol);
#define JAXFLASH_LOOK_FOR_BOTH_PHASES(symbol, ...) look_for(loaded.symbol.plan), look_for(loaded.symbol.launch);
  JAXFLASH_ACL_RUNTIME(JAXFLASH_REQUIRE)
  JAXFLASH_ACL_DESCRIPTORS(JAXFLASH_REQUIRE)
  JAXFLASH_ACL_OPTIONAL(JAXFLASH_LOOK_FOR)
  JAXFLASH_ACL_OPERATORS(JAXFLASH_LOOK_FOR_BOTH_PHASES)

  // Another library in the process may have come first, and may still be using CANN at exit: so no aclFinalize.
  const acl::Status status = loaded.aclInit.address(nullptr);
  if (status != acl::kSuccess && status != acl::kAlreadyInitialized)
    Fail(loaded, "aclInit failed with status " + std::to_string(status));
  uint32_t count = 0;
  Check(loaded, loaded.aclrtGetDeviceCount, &count);
  if (count == 0) throw std::runtime_error("CANN finds no NPU");
  loaded.device_count = count;
  const char* chip = loaded.aclrtGetSocName.address();
  if (!chip) Fail(loaded, "aclrtGetSocName failed");
  loaded.chip = chip;
  return loaded;
}

}  // namespace

const Cann& cann() {
  static const Cann& loaded = *new Cann(Load());  // never destroyed, since arrays may outlive the statics
  return loaded;
}

void Fail(const acl::Functions& functions, const std::string& failure) {
  const char* message = functions.aclGetRecentErrMsg.address();
  throw std::runtime_error(message && *message ? failure + ": " + message : failure);
}

}  // namespace jaxflash::ascend
