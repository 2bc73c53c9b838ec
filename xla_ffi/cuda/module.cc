// The extension module that hands the CUDA handlers to JAX.
#include <nanobind/nanobind.h>

#include "call.h"
#include "cuda/families.h"

namespace jaxflash::cuda {
namespace {

namespace nb = nanobind;

template <auto kRun, auto kDecode>
ffi::Error Execute(CUstream stream, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return Guarded([&] {
    const Call call(arguments, results, attributes);
    kRun(Launcher(stream, attributes), (call.*kDecode)());
  });
}

// Loads code before the program starts, when no graph is being captured and no collective is waiting.
ffi::Error Initialize(CUstream stream, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary attributes) {
  return Guarded([&] { Launcher(stream, attributes).LoadPrograms(); });
}

template <typename Binding>
auto WithSignature(Binding binding) {
  return std::move(binding).template Ctx<ffi::PlatformStream<CUstream>>().RemainingArgs().RemainingRets().Attrs();
}

template <auto kRun, auto kDecode>
nb::dict Stages() {
  XLA_FFI_DEFINE_HANDLER(kInitialize, Initialize, WithSignature(ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()),
                         {ffi::Traits::kCmdBufferCompatible});
  XLA_FFI_DEFINE_HANDLER(kExecute, (Execute<kRun, kDecode>), WithSignature(ffi::Ffi::Bind()),
                         {ffi::Traits::kCmdBufferCompatible});
  nb::dict stages;
  stages["initialize"] = nb::capsule(reinterpret_cast<void*>(kInitialize));
  stages["execute"] = nb::capsule(reinterpret_cast<void*>(kExecute));
  return stages;
}

nb::dict Handlers() {
  nb::dict handlers;
  handlers["jaxflash_sm90_forward"] = Stages<ForwardSm90, &Call::Forward>();
  handlers["jaxflash_sm90_tangent"] = Stages<TangentSm90, &Call::Forward>();
  handlers["jaxflash_sm90_backward"] = Stages<BackwardSm90, &Call::Backward>();
  handlers["jaxflash_sm80_forward"] = Stages<ForwardSm80, &Call::Forward>();
  handlers["jaxflash_sm80_backward"] = Stages<BackwardSm80, &Call::Backward>();
  handlers["jaxflash_short_forward"] = Stages<ForwardShort, &Call::Forward>();
  handlers["jaxflash_short_backward"] = Stages<BackwardShort, &Call::Backward>();
  handlers["jaxflash_tasks"] = Stages<ForwardByTasks, &Call::Forward>();
  handlers["jaxflash_decode"] = Stages<Decode, &Call::Forward>();
  return handlers;
}

}  // namespace
}  // namespace jaxflash::cuda

NB_MODULE(_cuda_ffi, module) {
  module.attr("ABI") = jaxflash::kAbi;
  module.attr("TABLE_DIGEST") = jaxflash::kTableDigest;
  module.def("handlers", &jaxflash::cuda::Handlers);
}
