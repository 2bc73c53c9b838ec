#pragma once

#include "operator_call.h"

namespace jaxflash::ascend {

// Checks the constraints of PromptFlashAttentionV3 that depend on the values of the sequence lengths. Python calls it
// while tracing where it knows them, and every call runs it again with the traced ones filled in.
void CheckLengths(const OperatorCall& call, const Integers& query_shape, const Integers& key_shape);

}  // namespace jaxflash::ascend
