// The kernel families. Each launches its own kernels, between the passes that all share.
#pragma once

#include "cuda/passes.h"

namespace jaxflash::cuda {

void ForwardSm90(const Launcher& launcher, const ForwardProblem& problem);
void BackwardSm90(const Launcher& launcher, const BackwardProblem& problem);

}  // namespace jaxflash::cuda
