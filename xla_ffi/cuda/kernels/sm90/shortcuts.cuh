// Cheaper exponents for the forward kernel's usual tile, which has nothing hidden and leaves the pivots as they are.
#pragma once

#include "sm90/forward_rows.cuh"

namespace jaxflash::cuda {

// One slow unit computes both tanh and the exponential, so a polynomial stands in for tanh. It is good for scores of up
// to half the cap, and keeps rising beyond. With a pivot well inside that range, a score above it overflows its weight,
// which ends the shortcut, and one below it weighs nothing.
struct PolynomialCap {
  const QueryWalk<Rows>& walk;
  int first_key;

  DEVICE bool suits(int, float pivot) const {
    return (pivot <= walk.p.softcap / 2 - 10) & (pivot >= 14 - walk.p.softcap / 2);
  }

  DEVICE float exponent(int i, float dot, float offset) const {
    const Params& p = walk.p;
    // The slow unit has time for a quarter of the scores.
    if (8 * i >= 3 * kKeyTile) return fmaf(fast_tanh(dot * in_units(p, p.scale)), p.softcap * kLog2E, offset);
    const auto& [linear, cubic, quintic] = walk.plan.cap_terms;
    const float square = dot * dot;
    return fmaf(dot, fmaf(square, fmaf(square, quintic, cubic), linear), offset);
  }
};

// Where all keys come before the query, ALiBi is linear in the key. A steep slope would make its rounding show.
struct LinearAlibi {
  const QueryWalk<Rows>& walk;
  int first_key;

  DEVICE bool suits(int row, float pivot) const {
    const bool is_before = first_key + kKeyTile <= walk.lines[row].reach.center;
    return is_before & (fabsf(slope(row)) <= 2) & (fabsf(pivot) <= kModerateScore);
  }

  DEVICE float exponent(int i, float dot, float offset) const {
    const int row = row_of(i);
    const Column column(first_key, i);
    const float at_base = fmaf(slope(row), float(column.base - walk.lines[row].reach.center), offset);
    return fmaf(dot, unit(), column.step ? fmaf(slope(row), float(column.step), at_base) : at_base);
  }

 private:
  DEVICE float unit() const { return walk.p.scale * kLog2E; }
  DEVICE float slope(int row) const { return walk.lines[kAlongDiagonals ? 0 : row].alibi_slope * unit(); }
};

using Shortcut = Either<kHasSoftcap, PolynomialCap, LinearAlibi>;

// Whether the warp may try it on this tile.
DEVICE bool has_shortcut(const QueryWalk<Rows>& walk, KeyStep step, const Softmax& softmax) {
  if constexpr (!kShortcut) return false;
  const Shortcut shortcut{walk, step.first_key};
  return __all_sync(kAllLanes, shortcut.suits(0, softmax.pivot[0]) & shortcut.suits(1, softmax.pivot[1]) &
                                   sees_all<kKeyTile>(walk.lines, step.first_key, step.mixed));
}

// Takes in a tile of dot products, or returns false if a pivot has to rise.
DEVICE bool try_shortcut(const QueryWalk<Rows>& walk, KeyStep step, const float (&dots)[kKeyTile / 2], Softmax& softmax,
                         u32 (&weights)[kKeyTile / 4]) {
  const Shortcut shortcut{walk, step.first_key};
  return softmax.try_add<kKeyTile / 2>(
      [&](int i, float offset) { return shortcut.exponent(i, dots[i], offset); },
      [&](int i, float low, float high) { weights[i / 2] = pack<Element>(low, high); });
}

}  // namespace jaxflash::cuda
