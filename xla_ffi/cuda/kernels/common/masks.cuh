// What the boolean mask and `mask_mod` make of whole tiles. kHasMask says that a call has either.
#pragma once

#include "common/ranges.cuh"
#include "functions/mask_mod.h"
#include "ptx/shared.cuh"

namespace jaxflash::cuda {

DEVICE bool mask_varies_by_head(const Params& p) { return kMaskModByHead || (kHasMaskArray && p.mask_strides.head); }

// What `mask_mod` may hold in a tile. Spans may overhang the arrays' ends.
DEVICE u32 mask_mod_content(const Params& p, int batch, int head, Span queries, Span keys) {
  const auto query = [&](int token) { return min(token, p.queries - 1); };
  const auto key = [&](int token) { return min(token, p.keys - 1); };
  return MaskMod(p, batch, head)
      .content(p, query(queries.begin), query(queries.end - 1), key(keys.begin), key(keys.end - 1));
}

// The same of both masks together.
DEVICE u32 tile_content(const Params& p, int batch, int head, Span queries, Span keys) {
  if constexpr (!kHasMaskMod) return mask_content(p, mask_cells_of(p, batch, head), queries, keys);
  const u32 of_mod = mask_mod_content(p, batch, head, queries, keys);
  const u32 of_array = kHasMaskArray ? mask_content(p, mask_cells_of(p, batch, head), queries, keys) : kSomeTrue;
  return of_mod & of_array | (of_mod | of_array) & kSomeFalse;
}

// Brings these keys' part of a mask of padding into L1, for the warps that will read it. The whole warp calls this.
DEVICE void prefetch_key_mask(const Params& p, int batch, int first_key, int keys) {
  if constexpr (kMaskByKey) {
    const int key = min(first_key + min(32 * lane_index(), keys - 1), p.keys - 1);
    prefetch_to_l1(p.mask + plane_offset(p.mask_strides, batch, 0) + key * p.mask_strides.key);
  }
}

// A span of the other side in 32 parts, for a coarse look at what `mask_mod` lets some tokens see.
template <Side kSide>
struct SpanParts {
  Span span;
  int origin = span.begin / kMaskCell * kMaskCell, size = ceil_div(span.end - origin, 32 * kMaskCell) * kMaskCell;

  DEVICE Span between(int first, int end) const {
    return {max(origin + first * size, span.begin), min(origin + end * size, span.end)};
  }

  DEVICE bool may_show(const Params& p, int batch, int head, Span tokens, int index) const {
    const Span part = between(index, index + 1);
    constexpr bool kQuery = kSide == Side::kQuery;
    return part.begin < part.end &&
           mask_mod_content(p, batch, head, kQuery ? tokens : part, kQuery ? part : tokens) & kSomeTrue;
  }
};

// The tokens' `reach_of_tile` less the ends that `mask_mod` hides, so that a walk need not class their tiles one by
// one. The whole warp calls this.
template <Side kSide>
DEVICE Span shown_to(const Params& p, int batch, Span tokens) {
  Span span = reach_of_tile<kSide, kHasSegments>(p, batch, tokens.begin, tokens.end - tokens.begin);
  if constexpr (kHasMaskMod && !kMaskModByHead) {
#pragma unroll 1
    while (span.end - span.begin > 32 * kMaskCell) {
      const SpanParts<kSide> parts{span};
      const u32 shown = __ballot_sync(kAllLanes, parts.may_show(p, batch, 0, tokens, lane_index()));
      if (!shown) return {};
      const int first = __ffs(shown) - 1, end = 32 - __clz(shown);
      span = parts.between(first, end);
      if (end - first > 8) break;
    }
  }
  return span;
}

}  // namespace jaxflash::cuda
