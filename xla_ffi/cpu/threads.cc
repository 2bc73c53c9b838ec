#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

namespace jaxflash::cpu {
namespace {

// Outlives ForEach, since the pool may start a worker long after the last task. Such a worker never touches the body.
class Loop {
 public:
  Loop(int64_t tasks, const Threads::Body& body) : tasks_(tasks), body_(body) {}

  void Work(int64_t worker) {
    int64_t done = 0;
    std::exception_ptr error;
    for (int64_t task; (task = next_.fetch_add(1, std::memory_order_relaxed)) < tasks_; ++done) {
      try {
        if (!error) body_(task, worker);
      } catch (...) {
        error = std::current_exception();
      }
    }
    const std::lock_guard lock(mutex_);
    if (error) error_ = error;
    if ((done_ += done) == tasks_) all_done_.notify_one();
  }

  void Wait() {
    std::unique_lock lock(mutex_);
    all_done_.wait(lock, [&] { return done_ == tasks_; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t tasks_;
  const Threads::Body& body_;
  std::atomic<int64_t> next_ = 0;
  std::mutex mutex_;
  std::condition_variable all_done_;
  int64_t done_ = 0;
  std::exception_ptr error_;
};

}  // namespace

void Threads::ForEach(int64_t tasks, const Body& body) const {
  const auto loop = std::make_shared<Loop>(tasks, body);
  for (int64_t worker = 1; worker < std::min(count_, tasks); ++worker) schedule_([=] { loop->Work(worker); });
  loop->Work(0);
  loop->Wait();
}

}  // namespace jaxflash::cpu
