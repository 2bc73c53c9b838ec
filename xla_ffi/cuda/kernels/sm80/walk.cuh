// The order of work: which tile a block owns, and which tiles of the other side it visits.
#pragma once

#include "common/line.cuh"
#include "ptx/mma.cuh"
#include "sm80/arguments.h"

namespace jaxflash::cuda::sm80 {

struct Place {
  u32 unit, tile;
};

DEVICE Place place_of_block(const Order& order) {
  const u32 block = anew(blockIdx.x), section_blocks = order.section * order.tiles, within = block % section_blocks;
  const u32 first = block / section_blocks * order.section, units = min(u32(order.section), order.units - first);
  return {first + within % units, within / units};
}

struct Step {
  int index;
  bool mixed;  // whether the boolean mask hides some of the tile
};

// Goes through first, first + stride, ... up to `end`, leaving out the tiles that the boolean mask hides.
class Walk {
 public:
  DEVICE Walk(int first, int stride, int end) : upcoming_(first), stride_(stride), end_(end) {}

  DEVICE bool includes(Step step) const { return step.index < end_; }

  // content(index) is a tile's `tile_content`. The whole warp calls this, and looks at 32 tiles at once.
  template <typename Content>
  DEVICE Step next(Content content) {
    return kHasMask ? next_visible(content) : Step{(upcoming_ += stride_) - stride_, false};
  }

 private:
  template <typename Content>
  DEVICE Step next_visible(Content content) {
    while (!visible_) {
      if (upcoming_ >= end_) return {upcoming_, false};
      const int index = upcoming_ + lane_index() * stride_;
      const u32 own = index < end_ ? content(index) : 0;
      visible_ = __ballot_sync(kAllLanes, own & kSomeTrue);
      mixed_ = __ballot_sync(kAllLanes, own & kSomeFalse);
      upcoming_ += 32 * stride_;
    }
    const int lane = __ffs(visible_) - 1;
    visible_ &= visible_ - 1;
    return {upcoming_ - (32 - lane) * stride_, bool(mixed_ >> lane & 1)};
  }

  int upcoming_, stride_, end_;
  u32 visible_ = 0, mixed_ = 0;  // a bit for each of the 32 tiles before `upcoming_`
};

}  // namespace jaxflash::cuda::sm80
