// Deals work to persistent blocks.
//
// A unit is a batch entry with some heads, and has `tiles` tiles, ranked from the longest to the shortest if causal.
// Units go in sections whose operands fit in L2 together. Sections take their tiles in alternating directions, and
// rounds their blocks, so that lengths change gradually and each block's long tiles are offset by short ones.
// When `paired`, a job is instead a tile and its mirror image, which makes all causal jobs equally long.
// Where lengths depend on the data, blocks draw jobs from a counter, if need be after sm90/sorting.cuh has ordered
// them.
#pragma once

#include "ptx/barrier.cuh"
#include "sm90/params.h"

namespace jaxflash::cuda {

struct Quotient {
  int quotient, remainder;
};

DEVICE Quotient divide(int n, const Divisor& by) {
  const u32 quotient = (__umulhi(n, by.multiplier) + n) >> by.shift;
  return {int(quotient), int(n - quotient * by.value)};
}

struct Assignment {
  int batch, part;  // `part` counts the units of one batch entry
  int rank;         // negative if there is nothing to do in this round
};

// `second_half` says which of a pair's tiles is meant.
DEVICE Assignment locate(const Schedule& schedule, int job, bool second_half) {
  const auto [section, within] = divide(job, schedule.section_jobs);
  const int sections_after = schedule.sections - 1 - section;
  const auto [place, member] =
      sections_after ? divide(within, schedule.section_units) : divide(within, schedule.last_section_units);
  const auto [outer, inner] = divide(section * schedule.section_units.value + member, schedule.inner_units);
  const bool mirrored = !schedule.claimed && (schedule.paired ? second_half : sections_after % 2);
  const int rank = mirrored ? schedule.tiles - 1 - place : place;
  return {schedule.batch_inner ? inner : outer, schedule.batch_inner ? outer : inner,
          schedule.paired && mirrored && rank == place ? -1 : rank};
}

// This block's work in a round. Returns false once there is no more. The whole warp calls this.
DEVICE bool assign(const Schedule& schedule, int round, Assignment& work) {
  const int pass = schedule.paired ? round / 2 : round;
  int job = pass * gridDim.x + (pass % 2 && !schedule.paired ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  if (schedule.claimed && round > 0) job = gridDim.x + uniform(lane_index() == 0 ? atomicAdd(schedule.claimed, 1) : 0);
  if (job >= schedule.jobs) return false;
  work = locate(schedule, schedule.sorted ? uniform(schedule.sorted[job]) : job, round % 2);
  return true;
}

}  // namespace jaxflash::cuda
