// Opens CANN at run time, and turns its statuses into exceptions.
#pragma once

#include <map>
#include <stdexcept>
#include <string>

#include "acl.h"

namespace jaxflash::ascend {

struct Cann : acl::Functions {
  int device_count = 0;
  std::string chip;                             // such as "Ascend910B3"
  std::map<std::string, std::string> absences;  // why each optional function or operator that is missing is so
};

// CANN, loaded and initialised by the first call that succeeds. Throws where it is absent.
const Cann& cann();

// Throws `failure` together with what CANN has to say about it.
[[noreturn]] void Fail(const acl::Functions& functions, const std::string& failure);

template <typename Signature, typename... Arguments>
void Check(const acl::Functions& functions, const acl::Function<Signature>& function, Arguments... arguments) {
  if (!function.address) throw std::runtime_error(cann().absences.at(function.name));
  if (const acl::Status status = function.address(arguments...); status != acl::kSuccess)
    Fail(functions, std::string(function.name) + " failed with status " + std::to_string(status));
}

template <typename Signature, typename... Arguments>
void Check(const acl::Function<Signature>& function, Arguments... arguments) {
  Check(cann(), function, arguments...);
}

// Gives a resource back from a destructor, which has nobody to report to. It tries once more at once: any later, the
// handle could be someone else's.
template <typename Signature, typename Handle>
void Release(const acl::Function<Signature>& function, Handle handle) noexcept {
  for (int attempt = 0; attempt < 2 && function.address(handle) != acl::kSuccess; ++attempt)
    cann().aclGetRecentErrMsg.address();  // clears the message, which would join that of the next failure
}

}  // namespace jaxflash::ascend
