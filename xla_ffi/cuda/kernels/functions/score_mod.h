// A call without a `score_mod`. jaxflash/backends/cuda/functions replaces this file for a call with one.
#pragma once

#include "functions/modified.cuh"

namespace jaxflash::cuda {

inline constexpr bool kHasScoreMod = false;
inline constexpr bool kScoreModIsLong = false;  // whether it is called, and not copied into each use
inline constexpr int kTerms = 0;

DEVICE constexpr Term term(int) { return {}; }

// The function for one token of a side. `set_token` follows `set_head`, and finds all that needs no other token.
template <Side kSide>
struct ScoreMod {
  DEVICE void set_head(const Params& p, int batch, int head) {}
  DEVICE void set_token(const Params& p, int token) {}

  // The score comes as a product, which an addition can then take in. `other` is under kOverhang beyond its side's end.
  DEVICE Modified<kTerms> operator()(const Params& p, float factor, float scale, Column other) const { return {}; }
};

}  // namespace jaxflash::cuda
