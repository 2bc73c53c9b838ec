// How the producer warp fetches tiles of keys and values: from dense arrays, or from pages of any size and layout.
#pragma once

#include "common/key_rows.cuh"
#include "sm90/tile.cuh"

namespace jaxflash::cuda {

// The whole warp calls everything here. A `load` first has one lane call `announce`, for what must be written before
// the tile's barrier completes.

struct DenseBox {
  Coordinates at;

  template <typename T, typename Announce>
  DEVICE void load(T& tile, const OperandMap& map, Barrier& done, Announce announce) const {
    if (!elected()) return;
    announce();
    done.expect(sizeof(T));
    tile.load(map, at, done);
  }
};

// A tile that starts on a multiple of kBoxKeys, as one box of the copy engine for each run of so many keys.
template <int kKeys>
class PageBoxes {
 public:
  // Keys after `wanted`, and pages before it, may hold NaN. They are not read, and become zeros.
  DEVICE PageBoxes(const Params& p, const KeyRows& rows, int first_key, Span wanted) {
#pragma unroll
    for (int i = 0; i < kBoxesPerLane; ++i) {
      const int key = first_key + min(32 * i + lane_index(), kBoxes - 1) * kBoxKeys;
      rows_[i] = rows.row(p, key, rows.page(p, key));
      present_[i] = key + kBoxKeys <= wanted.begin ? 0 : clamp(wanted.end - key, 0, kBoxKeys);
    }
  }

  // sm90_maps.cc explains the coordinates.
  template <typename T, typename Announce>
  DEVICE void load(T& tile, const TensorMap& map, Barrier& done, Announce announce) const {
    if (elected()) announce(), done.expect(sizeof(T));
#pragma unroll
    for (int i = 0; i < kBoxesPerLane; ++i) {
#pragma unroll 2
      for (int box = 32 * i; box < min(32 * i + 32, kBoxes); ++box) {
        const int row = __shfl_sync(kAllLanes, rows_[i], box), present = __shfl_sync(kAllLanes, present_[i], box);
        if (elected()) tile.load(map, {0, present, kCutAxis - present, row, kCutAxis}, done, box * kBoxKeys);
      }
    }
  }

 private:
  static constexpr int kBoxes = kKeys / kBoxKeys, kBoxesPerLane = ceil_div(kBoxes, 32);
  int rows_[kBoxesPerLane], present_[kBoxesPerLane];
};

// The keys and values of one sequence and KV head, in tiles of kKeys.
template <int kKeys>
class KeySource {
 public:
  DEVICE KeySource(const Params& p, int batch, int sequence, int kv_head, Span wanted)
      : origin_(token_box<Side::kKey>(p, batch, kv_head, 0)), rows_(p, batch, sequence, kv_head), wanted_(wanted) {}

  // Reads the page table, so call it before waiting for a buffer.
  DEVICE auto locate(const Params& p, int first_key) const {
    if constexpr (kPaged) {
      return PageBoxes<kKeys>(p, rows_, first_key, wanted_);
    } else {
      DenseBox box{origin_};
      box.at.x[2] += first_key;
      return box;
    }
  }

 private:
  Coordinates origin_;
  KeyRows rows_;
  Span wanted_;
};

}  // namespace jaxflash::cuda
