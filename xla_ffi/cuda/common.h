// What every kernel family does before and after its own kernels.
#pragma once

#include "cuda/kernels/common/params.h"
#include "cuda/launcher.h"

namespace jaxflash::cuda {

// Builds the kernels' argument, and launches the summaries of segment ids and mask that it points to.
Params MakeParams(const Launcher& launcher, const ForwardProblem& problem);
Params MakeParams(const Launcher& launcher, const BackwardProblem& problem);

// The scratch in which splits keep so many rows until they are merged.
Partials PartialRows(const Launcher& launcher, const Problem& problem, int64_t rows);

// Zeroes both for the next kernel, which may start early. The program of `role` must include common/clearing.cuh.
void Clear(const Launcher& launcher, const std::string& role, Words counters, Words sums = {});

// Writes the row statistics, and clears `floats_per_row` of `accumulator` for each padded row.
void PrepareRows(const Launcher& launcher, const Params& params, float* accumulator = nullptr, int floats_per_row = 0);

// Finishes the gradients of a `score_mod`'s arrays, where they were summed exactly.
void RoundCapturedSums(const Launcher& launcher, const BackwardProblem& problem, const Params& params);

// Sums the gradients of sinks and scales from the row statistics, if either is wanted.
void SumHeads(const Launcher& launcher, const Params& params);

}  // namespace jaxflash::cuda
