// The order in which persistent blocks take their work.
//
// A unit is a batch entry with some heads, and has `tiles` tiles, ranked from the longest to the shortest if causal.
// Units go in sections whose operands fit in L2 together. A job is a tile or, when `paired`, a tile and its mirror
// image, which makes all causal jobs equally long. The last jobs may be dealt out in shares, to fill the last round.
//
// Blocks draw their jobs from a counter, if need be after sm90/sorting.cuh has ordered them. So a block that starts
// late, because another kernel holds its multiprocessor, delays nothing.
#pragma once

#include "sm90/counters.cuh"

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

// `second_half` says which of a pair's tiles is meant. This ignores the sorting.
DEVICE Assignment locate(const Schedule& schedule, int job, bool second_half) {
  const auto [section, within] = divide(job, schedule.section_jobs);
  const int sections_after = schedule.sections - 1 - section;
  const auto [place, member] =
      sections_after ? divide(within, schedule.section_units) : divide(within, schedule.last_section_units);
  const auto [outer, inner] = divide(section * schedule.section_units.value + member, schedule.inner_units);
  const int rank = second_half ? schedule.tiles - 1 - place : place;
  return {schedule.batch_inner ? inner : outer, schedule.batch_inner ? outer : inner,
          second_half && rank == place ? -1 : rank};
}

DEVICE Assignment locate_sorted(const Schedule& schedule, int job, bool second_half) {
  return locate(schedule, schedule.sorted ? uniform(schedule.sorted[job]) : job, second_half);
}

// This block's job after so many draws. The whole warp calls this.
DEVICE int draw(Counters* counters, int earlier) {
  return counters ? draw(counters->drawn) : blockIdx.x + earlier * gridDim.x;
}

// This block's work in a round, where jobs are single tiles and stay whole. Returns false once there is no more.
DEVICE bool assign(const Schedule& schedule, int round, Assignment& work) {
  const int job = draw(schedule.counters, round);
  if (job >= schedule.jobs) return false;
  work = locate(schedule, job, false);
  return true;
}

// The same where the work is a list of tasks. The whole warp calls this.
DEVICE bool assign(const Schedule& schedule, const Tasks& tasks, Assignment& work, Task& task) {
  const int job = draw(tasks.counts->drawn);
  const auto [index, part] = divide(job, schedule.inner_units);
  if (index >= uniform(tasks.counts->tasks)) return false;
  const Task drawn = tasks.list[index];
  const Span tokens{uniform(drawn.tokens.begin), uniform(drawn.tokens.end)};
  task = {tokens,
          uniform(drawn.batch),
          uniform(drawn.sequence),
          uniform(drawn.split),
          uniform(drawn.splits),
          uniform(drawn.slot)};
  work = {task.batch, part};
  return true;
}

}  // namespace jaxflash::cuda
