// The XLA FFI handlers of the CPU backend, and the choice of instruction set.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <string_view>

#include "call.h"
#include "cpu/kernels.h"

namespace jaxflash::cpu {
namespace {

// Waking a thread takes about as long as this many multiply-adds.
constexpr double kWorkPerThread = 1 << 20;

struct InstructionSet {
  const char* name;
  const Kernels& kernels;
  bool supported;
};

// Fastest first.
const auto& InstructionSets() {
  static const InstructionSet sets[] = {
#ifdef __x86_64__
      {"avx512", kAvx512,
       __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl")},
      // Every processor with these two has F16C as well, which older compilers cannot ask about.
      {"avx2", kAvx2, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")},
#endif
      {"portable", kPortable, true},
  };
  return sets;
}

// An exported program may name an instruction set that this processor lacks. It then gets the fastest.
const Kernels& ChooseKernels(const ffi::Dictionary& attributes) {
  const auto name = Attribute<std::string_view>(attributes, "instruction_set");
  const InstructionSet* chosen = nullptr;
  for (const InstructionSet& set : InstructionSets())
    if (set.supported && (!chosen || set.name == name)) chosen = &set;
  return chosen->kernels;
}

Threads ChooseThreads(const Problem& p, ffi::ThreadPool& pool, const ffi::Dictionary& attributes) {
  int64_t count = Attribute<int64_t>(attributes, "threads");
  if (count <= 0) {
    const double work = (RowsPerUnit(p) + kRowsPerRead) * Units(p) * p.keys * (p.head_size + p.value_size);
    count = std::max(1.0, std::min<double>(work / kWorkPerThread, pool.num_threads()));
  }
  return Threads(count, [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); });
}

ModCode ReadModCode(const ffi::Dictionary& attributes) {
  const auto words = [&](std::string_view name) -> std::span<const int32_t> {
    if (!attributes.contains(name)) return {};
    const auto found = Attribute<ffi::Span<const int32_t>>(attributes, name);
    return {found.begin(), found.size()};
  };
  return {Bytecode(words("score_mod")), words("differentiated_arrays"), Bytecode(words("mask_mod")),
          Bytecode(words("mask_bounds"))};
}

// The forward pass or its tangent.
template <auto kPass>
ffi::Error Forward(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return Guarded([&] {
    const ForwardProblem problem = Call(arguments, results, attributes).Forward();
    (ChooseKernels(attributes).*kPass)(problem, ReadModCode(attributes), ChooseThreads(problem, pool, attributes));
  });
}

ffi::Error Backward(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                    ffi::Dictionary attributes) {
  return Guarded([&] {
    const BackwardProblem problem = Call(arguments, results, attributes).Backward();
    ChooseKernels(attributes).backward(problem, ReadModCode(attributes), ChooseThreads(problem, pool, attributes));
  });
}

// The first argument is the result's own memory.
ffi::Error WritePieces(ffi::AnyBuffer, ffi::Buffer<ffi::S32> places, ffi::AnyBuffer pieces,
                       ffi::Result<ffi::AnyBuffer> array) {
  const size_t bytes = pieces.size_bytes() / places.element_count();
  for (size_t i = 0; i < places.element_count(); ++i) {
    const int64_t place = places.typed_data()[i];
    if (place < 0 || (place + 1) * bytes > array->size_bytes()) continue;
    std::memcpy(static_cast<char*>(array->untyped_data()) + place * bytes,
                static_cast<const char*>(pieces.untyped_data()) + i * bytes, bytes);
  }
  return ffi::Error::Success();
}

auto Binding() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs(); }

XLA_FFI_DEFINE_HANDLER(kForwardHandler, Forward<&Kernels::forward>, Binding());
XLA_FFI_DEFINE_HANDLER(kTangentHandler, Forward<&Kernels::tangent>, Binding());
XLA_FFI_DEFINE_HANDLER(kBackwardHandler, Backward, Binding());
XLA_FFI_DEFINE_HANDLER(
    kWriteHandler, WritePieces,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<ffi::Buffer<ffi::S32>>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

}  // namespace

NB_MODULE(_cpu_ffi, module) {
  module.attr("ABI") = kAbi;
  module.attr("TABLE_DIGEST") = kTableDigest;
  module.def("handlers", [] {
    nanobind::dict handlers;
    handlers["jaxflash_cpu_forward"] = nanobind::capsule(reinterpret_cast<void*>(kForwardHandler));
    handlers["jaxflash_cpu_tangent"] = nanobind::capsule(reinterpret_cast<void*>(kTangentHandler));
    handlers["jaxflash_cpu_backward"] = nanobind::capsule(reinterpret_cast<void*>(kBackwardHandler));
    handlers["jaxflash_cpu_write"] = nanobind::capsule(reinterpret_cast<void*>(kWriteHandler));
    return handlers;
  });
  module.def("opcodes", [] {
    nanobind::list names;
#define JAXFLASH_APPEND(name) names.append(#name);
    JAXFLASH_OPCODES(JAXFLASH_APPEND)
#undef JAXFLASH_APPEND
    return names;
  });
  module.def("instruction_sets", [] {
    nanobind::list names;
    for (const InstructionSet& set : InstructionSets())
      if (set.supported) names.append(set.name);
    return names;
  });
}

}  // namespace jaxflash::cpu
