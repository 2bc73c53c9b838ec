// A call without a `mask_mod`. jaxflash/backends/cuda/functions replaces this file for a call with one.
#pragma once

#include "common/ranges.cuh"

namespace jaxflash::cuda {

inline constexpr bool kHasMaskMod = false;
inline constexpr bool kMaskModByHead = false;
inline constexpr bool kMaskModIsShort = false;  // whether it is worth a copy for each value of a fragment

struct MaskMod {
  DEVICE MaskMod(const Params& p, int batch, int head) {}

  DEVICE bool shows(const Params& p, int row, int column) const { return true; }

  // What the tile with these corners may hold: kSomeTrue, kSomeFalse or both.
  DEVICE u32 content(const Params& p, int row, int last_row, int column, int last_column) const { return kSomeTrue; }
};

}  // namespace jaxflash::cuda
