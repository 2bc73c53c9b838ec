// What the two functions take for one pair, and what a `score_mod` gives.
#pragma once

#include "common/fragment.cuh"
#include "common/ranges.cuh"

namespace jaxflash::cuda {

// A column of a fragment. A thread's values share `base`, and `step` is a constant once their loop is unrolled, so what
// is linear in the column is computed once for all of them.
struct Column {
  int index, base, step;

  DEVICE Column(int index) : index(index), base(index), step(0) {}
  // Of value i, in a fragment that starts at `first`.
  DEVICE Column(int first, int i) : index(first + column_of(i)), base(first + column_of(0)), step(i / 4 * 8 + i % 2) {}
  DEVICE operator int() const { return index; }

  DEVICE Column back(int columns) const {
    Column moved = *this;
    moved.index -= columns, moved.step -= columns;
    return moved;
  }
};

// A column of a fragment of N, whose `start` is a multiple of N.
template <int N>
struct Aligned {
  int start, within;

  DEVICE operator int() const { return start + within; }
};

// Which pairs read the same element of a captured array.
enum class Pattern { kHead, kQuery, kKey, kDiagonal, kAny };

// A lookup that a gradient flows to.
struct Term {
  int array;
  Pattern pattern;
  bool is_added;  // whether the new score's derivative by the element is one
};

template <int kCount>
struct Modified {
  float value;
  float slope = 1;  // by the old score
  // For each term, the element's place in its array, and the new score's derivative by it.
  i64 places[kCount ? kCount : 1];
  float by_element[kCount ? kCount : 1];
};

// `mod` comes by value, since its address would move all that is kept beside it into memory.
template <typename Mod>
__device__ __noinline__ auto call_score_mod(const Params& p, Mod mod, float factor, float scale, int column) {
  return mod(p, factor, scale, column);
}

template <bool kIsLong, typename Mod>
DEVICE auto modify(const Params& p, const Mod& mod, float factor, float scale, Column column) {
  return kIsLong ? call_score_mod(p, mod, factor, scale, column) : mod(p, factor, scale, column);
}

}  // namespace jaxflash::cuda
