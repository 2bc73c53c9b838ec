// The gradients of the arrays that `score_mod` reads. Any pair may add to any element, so threads add to copies.
#pragma once

#include "cpu/kernels/interpreter.h"

namespace jaxflash::cpu {
namespace {

// One copy of all the wanted gradients. They are doubles, because one element may have a term from every pair.
class CapturedSums {
 public:
  explicit CapturedSums(const BackwardProblem& p) : p_(p) {
    for (int array = 0; array < kMaxTail; ++array)
      if (p.d_captured[array]) sums_[array].resize(p.captured_layout[array].elements);
  }

  // How many copies to make, or zero if no gradient is wanted. Together they stay within a few times the keys' size.
  static int64_t Copies(const BackwardProblem& p, int64_t threads) {
    int64_t elements = 0;
    for (int array = 0; array < kMaxTail; ++array)
      elements += p.d_captured[array] ? p.captured_layout[array].elements : 0;
    const int64_t budget = std::max<int64_t>(1 << 23, Units(p) * p.keys * (p.head_size + p.value_size));
    return elements ? std::clamp<int64_t>(budget / elements, 1, threads) : 0;
  }

  // Adds a row's `terms`, one for each key of a tile, to the elements that `indices` names.
  void Add(int array, const Stripe& stripe, int row, Register indices, const float* terms) {
    const Broadcast& layout = p_.captured_layout[array];
    double* sums = sums_[array].data() + layout.BatchOffset(stripe.batch) + stripe.heads[row] * layout.head_stride;
    if (!indices.lane_step) {
      Floats total = {};
      for (int i = 0; i < kTileKeys; i += kLanes) total += Load(terms + i);
      sums[Clamp(indices.At<Ints>(row, 0), layout.columns - 1)[0]] += SumOfLanes(total);
      return;
    }
    for (int i = 0; i < kTileKeys; i += kLanes) {
      const Ints index = Clamp(indices.At<Ints>(row, i), layout.columns - 1);
      if (AreConsecutive(index)) {
        for (int lane = 0; lane < kLanes; ++lane) sums[index[0] + lane] += terms[i + lane];
      } else {
        for (int lane = 0; lane < kLanes; ++lane) sums[index[lane]] += terms[i + lane];
      }
    }
  }

  void Absorb(const CapturedSums& other) {
    for (int array = 0; array < kMaxTail; ++array)
      for (size_t i = 0; i < sums_[array].size(); ++i) sums_[array][i] += other.sums_[array][i];
  }

  void Write() const {
    for (int array = 0; array < kMaxTail; ++array)
      std::copy(sums_[array].begin(), sums_[array].end(), p_.d_captured[array]);
  }

 private:
  const BackwardProblem& p_;
  std::vector<double> sums_[kMaxTail];
};

}  // namespace
}  // namespace jaxflash::cpu
