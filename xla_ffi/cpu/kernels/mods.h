// What `score_mod` and `mask_mod` do to a chunk: which tiles they hide, the new scores, and the chain rule.
#pragma once

#include "cpu/kernels/captured_sums.h"

namespace jaxflash::cpu {
namespace {

// One thread's interpreters.
class Mods {
 public:
  Mods(const Problem& p, const ModCode& code)
      : p_(p), code_(code), score_mod_(p, code.score_mod), mask_mod_(p, code.mask_mod), bounds_(p, code.mask_bounds) {}

  bool any() const { return code_.score_mod || code_.mask_mod; }

  // Finds the class of each tile for each row, and narrows the rows' keys to the tiles that they may see.
  void Classify(Chunk& chunk) {
    if (!bounds_ || chunk.keys.empty()) return;
    // The rows of one head and a few queries share their classes, and are one row of the interpreter's stripe.
    constexpr int64_t kBandQueries = 16;
    const int64_t group = p_.heads / p_.kv_heads, first = chunk.rows.front().query, last = chunk.rows.back().query;
    const int64_t first_band = first / kBandQueries, bands = (last / kBandQueries - first_band + 1) * group;
    const Range tiles = chunk.Tiles();
    chunk.tile_classes.assign((bands + 1) * tiles.end, TileClass::kHidden);
    const auto classes_of = [&](int64_t band) { return chunk.tile_classes.data() + (1 + band) * tiles.end; };

    std::vector<Range> seen(bands, {p_.keys, 0});
    Stripe stripe{.batch = chunk.batch, .columns_per_lane = kTileKeys};
    for (int64_t begin = 0; begin < bands; begin += kStripeRows) {
      stripe.count = std::min<int64_t>(kStripeRows, bands - begin);
      for (int i = 0; i < stripe.count; ++i) {
        const int64_t start = (first_band + (begin + i) / group) * kBandQueries;
        stripe.heads[i] = chunk.kv_head * group + (begin + i) % group;
        stripe.rows[i] = std::max(start, first);
        stripe.last_rows[i] = std::min(start + kBandQueries - 1, last);
      }
      for (int64_t tile = tiles.begin; tile < tiles.end; tile += kTileKeys) {
        stripe.first_column = chunk.KeysOf(tile).begin;
        bounds_.Run(stripe);
        for (int i = 0; i < stripe.count; ++i)
          Record(i, Range{tile, tile + kTileKeys} & tiles, chunk, classes_of(begin + i), seen[begin + i]);
      }
    }

    chunk.common_keys = {};
    chunk.keys = {p_.keys, 0};
    for (Row& row : chunk.rows) {
      const int64_t band = (row.query / kBandQueries - first_band) * group + row.head % group;
      row.tile_classes = classes_of(band);
      row.keys = row.keys & seen[band];
      if (row.keys.empty()) {
        row.keys = {};
      } else {
        chunk.keys = {std::min(chunk.keys.begin, row.keys.begin), std::max(chunk.keys.end, row.keys.end)};
      }
    }
    if (chunk.keys.empty()) chunk.keys = {};
  }

  // Replaces the scores of up to kStripeRows rows by those of `score_mod`, or by -inf where `mask_mod` hides them.
  void Apply(const Chunk& chunk, Range rows, Range keys, View scores) {
    stripe_ = {.batch = chunk.batch, .count = int(rows.size()), .first_column = int32_t(keys.begin), .scores = scores};
    bool is_full = true;
    for (int i = 0; i < stripe_.count; ++i) {
      const Row& row = chunk.rows[rows.begin + i];
      stripe_.heads[i] = row.head - chunk.batch * p_.heads;
      stripe_.rows[i] = row.query;
      is_full &= !row.tile_classes || row.tile_classes[chunk.TileOf(keys.begin)] == TileClass::kFull;
    }
    if (score_mod_) {
      score_mod_.Run(stripe_);
      const Register result = score_mod_.Result(0);
      for (int row = 0; row < stripe_.count; ++row)
        for (int i = 0; i < kTileKeys; i += kLanes) Store(scores[row] + i, result.At(row, i));
    }
    if (is_full) return;
    mask_mod_.Run(stripe_);
    const Register visible = mask_mod_.Result(0);
    for (int row = 0; row < stripe_.count; ++row)
      for (int i = 0; i < kTileKeys; i += kLanes)
        Store(scores[row] + i, visible.At<Ints>(row, i) ? Load(scores[row] + i) : Splat(-kInfinity));
  }

  // After `Apply`: turns the gradient of the new scores into that of the old, and adds those of the captured arrays.
  void Chain(Range keys, View d_scores, CapturedSums* sums) const {
    // A hidden pair's gradient is zero, whatever its slope. The lanes past a short tile hold anything.
    const auto times = [&](Register slope, int row, int i) {
      const Floats d_score = LaneNumbers() + i < int32_t(keys.size()) ? Load(d_scores[row] + i) : Floats{};
      return d_score == 0 ? Floats{} : d_score * slope.At(row, i);
    };
    for (int row = 0; row < stripe_.count; ++row) {
      for (size_t read = 0; read < code_.differentiated_arrays.size(); ++read) {
        float terms[kTileKeys];
        for (int i = 0; i < kTileKeys; i += kLanes) Store(terms + i, times(score_mod_.Result(3 + 2 * read), row, i));
        sums->Add(code_.differentiated_arrays[read], stripe_, row, score_mod_.Result(2 + 2 * read), terms);
      }
      for (int i = 0; i < kTileKeys; i += kLanes) Store(d_scores[row] + i, times(score_mod_.Result(1), row, i));
    }
  }

  // After `Apply`: turns the tangent of the old scores into that of the new, with the captured arrays' part. It may be
  // anything where a pair is hidden.
  void Push(View t_scores) const {
    for (int row = 0; row < stripe_.count; ++row) {
      for (int i = 0; i < kTileKeys; i += kLanes) {
        Floats t_score = Load(t_scores[row] + i) * score_mod_.Result(1).At(row, i);
        for (size_t read = 0; read < code_.differentiated_arrays.size(); ++read) {
          const int array = code_.differentiated_arrays[read];
          const Broadcast& layout = p_.captured_layout[array];
          const float* tangents = static_cast<const float*>(p_.t_captured[array]) + layout.BatchOffset(stripe_.batch) +
                                  stripe_.heads[row] * layout.head_stride;
          const Ints index = Clamp(score_mod_.Result(2 + 2 * read).At<Ints>(row, i), layout.columns - 1);
          Floats found;
          for (int lane = 0; lane < kLanes; ++lane) found[lane] = tangents[index[lane]];
          t_score += found * score_mod_.Result(3 + 2 * read).At(row, i);
        }
        Store(t_scores[row] + i, t_score);
      }
    }
  }

 private:
  // Keeps what the bounds say of one band, whose lanes are these tiles.
  void Record(int band, Range tiles, Chunk& chunk, TileClass* classes, Range& seen) const {
    for (int first_lane = 0; first_lane < tiles.size(); first_lane += kLanes) {
      const Ints may_show = bounds_.Result(0).At<Ints>(band, first_lane),
                 may_hide = bounds_.Result(1).At<Ints>(band, first_lane);
      for (int lane = 0; lane < std::min<int64_t>(kLanes, tiles.size() - first_lane); ++lane) {
        if (!may_show[lane]) continue;
        const int64_t tile = tiles.begin + first_lane + lane;
        classes[tile] = may_hide[lane] ? TileClass::kMixed : TileClass::kFull;
        chunk.tile_classes[tile] = TileClass::kMixed;
        seen = {std::min(seen.begin, chunk.KeysOf(tile).begin), chunk.KeysOf(tile).end};
      }
    }
  }

  const Problem& p_;
  const ModCode& code_;
  Interpreter score_mod_, mask_mod_, bounds_;
  Stripe stripe_;
};

// Calls `body` with each stripe of a block's rows, and with the number of its first row within the block.
template <typename Body>
JAXFLASH_INLINE void ForEachStripe(Range block, Body body) {
  for (int64_t row = block.begin; row < block.end; row += kStripeRows)
    body(Range{row, row + kStripeRows} & block, row - block.begin);
}

}  // namespace
}  // namespace jaxflash::cpu
