// Compiled programs, each of which runs on one NPU.
#include "objects.h"

namespace jaxflash::ascend::pjrt {

// Serves as both PJRT_Executable and PJRT_LoadedExecutable. The lists hold the outputs as PJRT asks for them.
struct Executable {
  std::shared_ptr<const CompiledProgram> program;
  std::shared_ptr<const std::string> source;
  Device* device;
  Integers sizes;
  std::vector<size_t> ranks, memory_kind_sizes;
  std::vector<const char*> memory_kinds;
};

namespace {

constexpr std::string_view kFormat = "mlir";
constexpr LogicalDeviceIds kOnlyDevice{0, 0};

const Compiler* compile;  // never destroyed: it holds a Python function

void Compile(Client_Compile& args) {
  if (std::string_view(args.program->format, args.program->format_size) != kFormat)
    throw std::invalid_argument("the platform jaxflash_ascend compiles StableHLO only");
  auto executable = std::make_unique<Executable>();
  executable->source = std::make_shared<std::string>(args.program->code, args.program->code_size);
  executable->program = std::make_shared<CompiledProgram>(
      (*compile)(*executable->source, {args.compile_options, args.compile_options_size}));
  executable->device = args.client->devices.at(executable->program->npu);
  for (const Integers& shape : executable->program->output_shapes) {
    executable->sizes.insert(executable->sizes.end(), shape.begin(), shape.end());
    executable->ranks.push_back(shape.size());
    executable->memory_kinds.push_back(kMemoryKind.data());
    executable->memory_kind_sizes.push_back(kMemoryKind.size());
  }
  args.executable = executable.release();
}

void Execute(LoadedExecutable_Execute& args) {
  Device* device = args.executable->device;
  const CompiledProgram& program = *args.executable->program;
  if (args.num_devices != 1 || (args.execute_device && args.execute_device != device))
    throw std::invalid_argument("the program was compiled for " + device->name + " alone");
  Allocations arguments;
  for (size_t index = 0; index < args.num_args; ++index) {
    const Buffer& buffer = *args.argument_lists[0][index];
    if (buffer.device != device)
      throw std::invalid_argument("an argument is on " + buffer.device->name + " and the program on " + device->name);
    arguments.push_back(buffer.allocation());
  }
  const Allocations outputs = program.run(arguments);
  for (size_t index = 0; index < program.output_shapes.size(); ++index)
    args.output_lists[0][index] =
        new Buffer(device, program.output_types[index], program.output_shapes[index], outputs.at(index));
  if (args.device_complete_events) args.device_complete_events[0] = new Event;
}

void ServeQuestions(Api& api) {
  Serve<Executable_Name>(
      api, [](auto& args) { Lend(args.executable->program->name, args.executable_name, args.executable_name_size); });
  Serve<Executable_NumReplicas>(api, [](auto& args) { args.num_replicas = 1; });
  Serve<Executable_NumPartitions>(api, [](auto& args) { args.num_partitions = 1; });
  Serve<Executable_NumOutputs>(api, [](auto& args) { args.num_outputs = args.executable->ranks.size(); });
  Serve<Executable_SizeOfGeneratedCodeInBytes>(api, [](auto& args) { args.size_in_bytes = 0; });
  Serve<Executable_OutputElementTypes>(
      api, [](auto& args) { Lend(args.executable->program->output_types, args.output_types, args.num_output_types); });
  Serve<Executable_OutputDimensions>(api, [](auto& args) {
    Lend(args.executable->ranks, args.dim_sizes, args.num_outputs);
    args.dims = args.executable->sizes.data();
  });
  Serve<Executable_OutputMemoryKinds>(api, [](auto& args) {
    Lend(args.executable->memory_kinds, args.memory_kinds, args.num_outputs);
    args.memory_kind_sizes = args.executable->memory_kind_sizes.data();
  });
  // Asked twice: for the size, then with room for the code.
  Serve<Executable_OptimizedProgram>(api, [](auto& args) {
    const std::string& source = *args.executable->source;
    Lend(kFormat, args.program->format, args.program->format_size);
    if (!args.program->code) return void(args.program->code_size = source.size());
    if (args.program->code_size < source.size()) throw std::invalid_argument("the buffer is smaller than the program");
    source.copy(args.program->code, source.size());
  });
  Serve<LoadedExecutable_AddressableDevices>(api, [](auto& args) {
    args.addressable_devices = &args.executable->device;
    args.num_addressable_devices = 1;
  });
  Serve<LoadedExecutable_AddressableDeviceLogicalIds>(api, [](auto& args) {
    args.addressable_device_logical_ids = &kOnlyDevice;
    args.num_addressable_device_logical_ids = 1;
  });
  Serve<LoadedExecutable_GetDeviceAssignment>(api, [](auto& args) {
    Lend(args.executable->program->device_assignment, args.serialized_bytes, args.serialized_bytes_size);
    args.serialized_device_assignment = nullptr;
    args.serialized_device_assignment_deleter = [](void*) {};
  });
}

}  // namespace

void ServeExecutables(Api& api, Compiler compiler) {
  compile = new Compiler(std::move(compiler));
  Serve<Client_Compile>(api, [](auto& args) { Compile(args); });
  Serve<LoadedExecutable_Execute>(api, [](auto& args) { Execute(args); });
  Serve<LoadedExecutable_GetExecutable>(api,
                                        [](auto& args) { args.executable = new Executable(*args.loaded_executable); });
  Serve<LoadedExecutable_Destroy>(api, [](auto& args) { delete args.executable; });
  Serve<Executable_Destroy>(api, [](auto& args) { delete args.executable; });
  ServeQuestions(api);
}

}  // namespace jaxflash::ascend::pjrt
