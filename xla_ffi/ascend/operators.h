#pragma once

#include "npu.h"
#include "operator_call.h"

namespace jaxflash::ascend {

// A dense row-major array on an NPU.
struct Array {
  std::shared_ptr<Allocation> memory;
  Integers shape;
};

// Runs the call to its end. `arrays` are those of the slots that are not absent, in order.
void Run(Npu& npu, OperatorCall call, const std::vector<Array>& arrays);

}  // namespace jaxflash::ascend
