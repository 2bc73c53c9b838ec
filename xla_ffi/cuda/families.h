// The kernel families. Each launches its own kernels, between the passes that all share.
#pragma once

#include "cuda/common.h"
#include "cuda/kernels/common/tasks.h"

namespace jaxflash::cuda {

void ForwardSm90(const Launcher& launcher, const ForwardProblem& problem);
void TangentSm90(const Launcher& launcher, const ForwardProblem& problem);
void BackwardSm90(const Launcher& launcher, const BackwardProblem& problem);

void ForwardSm80(const Launcher& launcher, const ForwardProblem& problem);
void BackwardSm80(const Launcher& launcher, const BackwardProblem& problem);
void Decode(const Launcher& launcher, const ForwardProblem& problem);
void ForwardShort(const Launcher& launcher, const ForwardProblem& problem);
void BackwardShort(const Launcher& launcher, const BackwardProblem& problem);

// Divides the work on the device, and has Hopper's forward kernel or the portable ones do it.
void ForwardByTasks(const Launcher& launcher, const ForwardProblem& problem);
void RunTasksSm90(const Launcher& launcher, const std::string& role, const Problem& problem, const Params& params,
                  const Tasks& tasks, int64_t most_jobs);

// Writes all of d_bias, summing in a fixed order. The row statistics must have been written.
void BiasGradientSm80(const Launcher& launcher, const BackwardProblem& problem, const Params& params);

}  // namespace jaxflash::cuda
