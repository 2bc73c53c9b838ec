// Fetches the next tile from memory while this one is being worked on.
#pragma once

#include "cpu/kernels/vector.h"

namespace jaxflash::cpu {
namespace {

constexpr int64_t kCacheLine = 64;

JAXFLASH_INLINE void Prefetch(const void* start, int64_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(start);
  for (uintptr_t line = first & -kCacheLine; line < first + bytes; line += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
}

// A head's keys lie too far apart for the processor to foresee, and a burst of prefetches stalls it as loads would. So
// they are spread over the arithmetic, at a pace that assumes as much of it as the last tile had.
class Prefetcher {
 public:
  void Add(const void* start, int64_t bytes) { added_.push_back({start, bytes}); }

  // Drops what is left, and turns to what has been added since the last call.
  void Start() {
    spans_.swap(added_);
    added_.clear();
    next_ = 0;
    work_per_span_ = 0.75 * work_ / (spans_.size() + 1);
    work_ = due_ = 0;
  }

  // Reports about this many vector instructions of work.
  JAXFLASH_INLINE void Advance(int64_t work) {
    for (work_ += work; due_ < work_ && next_ < spans_.size(); due_ += work_per_span_) {
      const Span span = spans_[next_++];
      Prefetch(span.start, span.bytes);
    }
  }

 private:
  struct Span {
    const void* start;
    int64_t bytes;
  };

  std::vector<Span> spans_, added_;
  size_t next_ = 0;
  int64_t work_ = 0, due_ = 0, work_per_span_ = 0;
};

}  // namespace
}  // namespace jaxflash::cpu
