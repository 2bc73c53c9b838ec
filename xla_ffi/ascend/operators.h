#pragma once

#include "descriptors.h"

namespace jaxflash::ascend {

// Runs the call to its end. `arrays` are those of the slots that are not absent, in order.
void Run(Npu& npu, OperatorCall call, const std::vector<Array>& arrays);

}  // namespace jaxflash::ascend
