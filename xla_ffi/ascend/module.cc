// jaxflash.backends._ascend_ffi: the staged handler, the plugin, and the core as the plugin's programs use it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "lengths.h"
#include "plugin/plugin.h"
#include "staged.h"

namespace nb = nanobind;

namespace jaxflash::ascend {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ConstBytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Python holds an allocation through this, so that freeing one never needs the GIL.
struct Block {
  std::shared_ptr<Allocation> allocation;
};

// Runs Python from one of XLA's threads. Its exceptions leave as C++ ones, which are safe to drop without the GIL.
template <typename Body>
auto InPython(Body&& body) {
  const nb::gil_scoped_acquire gil;
  try {
    return body();
  } catch (const nb::python_error& error) {
    const std::string message = nb::str(error.value()).c_str();
    if (error.matches(PyExc_ValueError)) throw std::invalid_argument(message);
    throw std::runtime_error(message.empty() ? nb::type_name(error.type()).c_str() : message);
  }
}

// A reference that any thread may drop.
std::shared_ptr<PyObject> Share(nb::object object) {
  return {object.release().ptr(), [](PyObject* pointer) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire gil;
            Py_DECREF(pointer);
          }};
}

CompiledProgram FromPython(const nb::object& compiled) {
  CompiledProgram program;
  program.name = nb::cast<std::string>(compiled.attr("name"));
  program.npu = nb::cast<int>(compiled.attr("npu"));
  const auto assignment = nb::cast<nb::bytes>(compiled.attr("device_assignment"));
  program.device_assignment.assign(assignment.c_str(), assignment.size());
  for (const nb::handle type : compiled.attr("output_types"))
    program.output_types.push_back(static_cast<pjrt::Buffer_Type>(nb::cast<int>(type)));
  program.output_shapes = nb::cast<std::vector<Integers>>(compiled.attr("output_shapes"));
  program.run = [run = Share(compiled.attr("run"))](const Allocations& arguments) {
    return InPython([&] {
      nb::list blocks;
      for (const auto& argument : arguments) blocks.append(Block{argument});
      Allocations outputs;
      for (const nb::handle block : nb::handle(run.get())(blocks))
        outputs.push_back(nb::cast<Block&>(block).allocation);
      return outputs;
    });
  };
  return program;
}

nb::capsule Plugin(nb::object compile, Integers stablehlo_version) {
  Compiler compiler = [compile = Share(std::move(compile))](std::string_view code, std::string_view options) {
    return InPython([&] {
      return FromPython(
          nb::handle(compile.get())(nb::bytes(code.data(), code.size()), nb::bytes(options.data(), options.size())));
    });
  };
  return nb::capsule(CreatePlugin(std::move(compiler), std::move(stablehlo_version)), "pjrt_c_api");
}

void BindBlock(nb::module_& module) {
  nb::class_<Block>(module, "Block")
      .def_static(
          "empty", [](int npu, size_t bytes) { return Block{std::make_shared<Allocation>(Npu::Get(npu), bytes)}; },
          WithoutGil())
      .def_static(
          "from_host",
          [](int npu, const ConstBytes& data) {
            return Block{Allocation::FromHost(Npu::Get(npu), data.data(), data.size())};
          },
          WithoutGil())
      .def(
          "to_host",
          [](const Block& block, const Bytes& data) {
            if (data.size() != block.allocation->bytes()) throw std::invalid_argument("the array has another size");
            block.allocation->ToHost(data.data());
          },
          WithoutGil());
}

void BindCall(nb::module_& module) {
  nb::class_<OperatorCall>(module, "OperatorCall")
      .def(nb::new_([](const nb::dict& attributes) {
        return ReadCall(
            [&]<typename Field>(const char* name, Field& field) { field = nb::cast<Field>(attributes[name]); });
      }))
      .def("check_lengths", CheckLengths)
      .def(
          "run",
          [](const OperatorCall& call, int npu, const std::vector<Block>& blocks, const std::vector<Integers>& shapes) {
            std::vector<Array> arrays;
            for (size_t index = 0; index < blocks.size(); ++index)
              arrays.push_back({blocks[index].allocation, shapes.at(index)});
            Run(Npu::Get(npu), call, arrays);
          },
          WithoutGil());
}

}  // namespace
}  // namespace jaxflash::ascend

NB_MODULE(_ascend_ffi, module) {
  using namespace jaxflash::ascend;
  nb::set_leak_warnings(false);  // JAX's caches keep programs until the process ends
  module.attr("ABI") = kAbi;
  module.def("chip", [] { return cann().chip; });
  module.def("absences", [] { return cann().absences; });
  module.def("npu_count", [] { return cann().device_count; });
  module.def("staged_handler", [] { return nb::capsule(StagedHandler()); });
  module.def("plugin", Plugin);
  BindBlock(module);
  BindCall(module);
}
