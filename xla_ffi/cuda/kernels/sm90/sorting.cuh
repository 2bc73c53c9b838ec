// Sorts a schedule's jobs by lengths that only the device knows, so that no long one is drawn last.
#pragma once

#include "common/fragment.cuh"
#include "sm90/schedule.cuh"

namespace jaxflash::cuda {

inline constexpr int kSortingThreads = 1024;

// Fills `schedule.sorted` with the jobs from the longest to the shortest. Lengths within a factor of two keep their
// order, so that neighbours still share L2. One block of kSortingThreads calls this.
template <typename LengthOf>
DEVICE void sort_jobs(const Schedule& schedule, LengthOf length_of) {
  __shared__ int places[32][32];  // by class and warp: first a count, then where its next job goes
  __shared__ int class_sizes[32];
  const int warp = threadIdx.x / 32, lane = lane_index(), share = ceil_div(schedule.jobs, 32);
  const int end = min((warp + 1) * share, schedule.jobs);
  const auto visit_own_jobs = [&](bool writes) {
    for (int first = warp * share; first < end; first += 32) {
      const int job = first + lane;
      // Lanes beyond the end form a class of their own.
      const int kind = job < end ? __clz(length_of(locate(schedule, job, false)) | 1) : -1;
      const u32 alike = __match_any_sync(kAllLanes, kind);
      const int place = job < end ? places[kind][warp] + __popc(alike << (31 - lane)) : 0;
      __syncwarp();
      if (job < end && writes) schedule.sorted[place - 1] = job;
      if (job < end && alike >> lane == 1) places[kind][warp] = place;
      __syncwarp();
    }
  };

  places[lane][warp] = 0;
  __syncwarp();
  visit_own_jobs(false);
  __syncthreads();
  const int count = places[warp][lane], up_to_here = warp_running_sum(count);
  if (lane == 31) class_sizes[warp] = up_to_here;
  __syncthreads();
  places[warp][lane] = __reduce_add_sync(kAllLanes, lane < warp ? class_sizes[lane] : 0) + up_to_here - count;
  __syncthreads();
  visit_own_jobs(true);
}

}  // namespace jaxflash::cuda
