#pragma once

namespace jaxflash::ascend {

// An XLA FFI handler for the CPU platform: it copies a call's operands to an NPU, runs it, and copies the results back.
void* StagedHandler();

}  // namespace jaxflash::ascend
