// The PJRT plugin of the platform "jaxflash_ascend". It lists the NPUs and keeps arrays on them. What a program does is
// left to a compiler from outside: jaxflash/backends/ascend/executables.py.
#pragma once

#include <functional>
#include <string_view>

#include "../operators.h"
#include "pjrt.h"

namespace jaxflash::ascend {

using Allocations = std::vector<std::shared_ptr<Allocation>>;

struct CompiledProgram {
  std::string name;
  int npu;
  std::string device_assignment;  // a serialised DeviceAssignmentProto
  std::vector<pjrt::Buffer_Type> output_types;
  std::vector<Integers> output_shapes;
  std::function<Allocations(const Allocations&)> run;
};

// Takes serialised StableHLO and serialised compile options.
using Compiler = std::function<CompiledProgram(std::string_view program, std::string_view options)>;

// The plugin's table of functions, which lives as long as the process. JAX writes programs in `stablehlo_version`.
const pjrt::Api* CreatePlugin(Compiler compiler, Integers stablehlo_version);

}  // namespace jaxflash::ascend
