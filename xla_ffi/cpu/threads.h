// Shares tasks between the calling thread and a pool.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

namespace jaxflash::cpu {

class Threads {
 public:
  using Scheduler = std::function<void(std::function<void()>)>;
  using Body = std::function<void(int64_t task, int64_t worker)>;

  Threads(int64_t count, Scheduler schedule) : count_(count), schedule_(std::move(schedule)) {}

  int64_t count() const { return count_; }

  // Starts the tasks in order, returns when all are done, and rethrows what one threw. Workers are numbered below
  // count(), and each runs one task at a time. If the pool is busy, the caller does all the work itself.
  void ForEach(int64_t tasks, const Body& body) const;

 private:
  int64_t count_;
  Scheduler schedule_;
};

}  // namespace jaxflash::cpu
