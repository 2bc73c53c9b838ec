// The gradients of the arrays that a `score_mod` reads. Pairs that read one element are summed on chip, by the pattern
// of the index, before an atomic addition.
//
// A warp's 16 rows must be consecutive tokens of one head. kWantsCaptured has a bit for each array that is wanted.
#pragma once

#include "common/line.cuh"
#include "functions/exact_sums.cuh"

namespace jaxflash::cuda {

inline constexpr int kTermSlots = kTerms ? kTerms : 1;

// Calls visit(number, term) for each term of a wanted array.
template <typename Visit>
DEVICE void for_wanted_terms(Visit visit) {
#pragma unroll
  for (int n = 0; n < kTerms; ++n)
    if (kWantsCaptured >> term(n).array & 1) visit(n, term(n));
}

DEVICE void add_to_captured(const Params& p, int array, i64 place, float sum) {
  if (sum == 0) return;
  // Infinities and NaN give one result in any order.
  if (kExactSums && fabsf(sum) <= kFloatMax) return add_exactly(p.exact_sums[array] + kLimbs * place, sum);
  atomicAdd(p.d_captured[array] + place, sum);
}

// What a thread has summed for the element that each of its two rows read last. It lasts through a whole walk.
struct OpenSums {
  struct Sum {
    i64 place = -1;
    float value = 0;
  } sums[kTermSlots][2];

  // The whole warp calls these.
  DEVICE void close(const Params& p, int n, int row) {
    Sum& sum = sums[n][row];
    const bool is_shared = __all_sync(kAllLanes, sum.place == __shfl_sync(kAllLanes, sum.place, 0));
    const bool is_of_quad = term(n).pattern != Pattern::kAny;
    const float total = is_shared ? warp_sum(sum.value) : is_of_quad ? quad_sum(sum.value) : sum.value;
    if (lane_index() % (is_shared ? 32 : is_of_quad ? 4 : 1) == 0) add_to_captured(p, term(n).array, sum.place, total);
    sum.value = 0;
  }

  DEVICE void close_all(const Params& p) {
    for_wanted_terms([&](int n, Term) { close(p, n, 0), close(p, n, 1); });
  }
};

// The sums of one fragment of N columns from `first`.
template <int N, Side kSide>
class FragmentSums {
 public:
  DEVICE FragmentSums(const Params& p, OpenSums& open, const Line<kSide> (&lines)[2], int first)
      : p_(p), open_(open), lines_(lines), first_(first) {
#pragma unroll
    for (int i = 0; i < kTermSlots * 2 * kGroups; ++i) sums_[i / 2 / kGroups][i / 2 % kGroups][i % 2] = -0.f;
  }

  // Takes in the gradient of value i's new score, which is zero if the pair is hidden.
  DEVICE void add(int i, const Modified<kTerms>& modified, float d_score) {
    for_wanted_terms([&](int n, Term term) {
      const float share = term.is_added ? d_score : d_score != 0 ? d_score * modified.by_element[n] : 0;
      if (term.pattern == Pattern::kAny) {
        OpenSums::Sum& sum = open_.sums[n][row_of(i)];
        if (sum.place != modified.places[n]) add_to_captured(p_, term.array, sum.place, sum.value), sum.value = 0;
        sum = {modified.places[n], sum.value + share};
      } else if (is_along_row(term)) {
        sums_[n][0][row_of(i)] += share;
      } else {
        // The second row is eight below the first, so its diagonals are those of the group of columns before.
        sums_[n][kSpare + i / 4 - (term.pattern == Pattern::kDiagonal && row_of(i))][i % 2] += share;
      }
    });
  }

  // The same for a function that only adds to the score.
  DEVICE void add(int i, float d_score) { add(i, lines_[row_of(i)].mod(p_, 0, 0, {first_, i}), d_score); }

  // The whole warp calls this.
  DEVICE void finish() {
    for_wanted_terms([&](int n, Term term) {
      if (is_along_row(term)) {
        finish_row(n, 0), finish_row(n, 1);
      } else if (term.pattern != Pattern::kAny) {
        finish_across_rows(n, term.pattern == Pattern::kDiagonal);
      }
    });
  }

 private:
  // Sums come in groups of eight columns or diagonals, of which the latter start up to two groups early.
  static constexpr int kSpare = 2, kGroups = round_up(kSpare + N / 8, 4) + 1;

  DEVICE static bool is_along_row(Term term) {
    return term.pattern == Pattern::kHead || term.pattern == (kSide == Side::kQuery ? Pattern::kQuery : Pattern::kKey);
  }

  DEVICE void finish_row(int n, int row) {
    OpenSums::Sum& sum = open_.sums[n][row];
    const i64 place = lines_[row].mod(p_, 0, 0, first_).places[n];
    if (__any_sync(kAllLanes, place != sum.place)) open_.close(p_, n, row);
    sum = {place, sum.value + sums_[n][0][row]};
  }

  // Each of the eight quads holds one share of every column or diagonal. Three exchanges add those up, and each leaves
  // a lane half as many sums as it had.
  DEVICE void finish_across_rows(int n, bool is_diagonal) {
    const int quad = lane_index() / 4, skew = is_diagonal ? quad : 0, kept = is_diagonal ? 0 : quad % 2;
    const int even = column_of_rank(0) - skew, own = (even + kept) & 7;  // places in a group
    const auto exchange = [&](int bit, float keep, float send) {
      const int other = quad ^ bit;
      return keep + __shfl_sync(kAllLanes, send, 4 * other + ((own + (is_diagonal ? other : 0)) & 7) / 2);
    };
    const auto halve = [&](int bit, float low, float high) {
      return exchange(bit, quad & bit ? high : low, quad & bit ? low : high);
    };
    const auto of_two_quads = [&](int group) {
      if (group >= kSpare + N / 8) return 0.f;
      const float low = even < 0 ? sums_[n][group + 1][0] : sums_[n][group][0];
      const float high = even + 1 < 0 ? sums_[n][group + 1][1] : sums_[n][group][1];
      return is_diagonal ? exchange(1, low, high) : halve(1, low, high);
    };

    const int first_token = __shfl_sync(kAllLanes, lines_[0].token, 0);
#pragma unroll
    for (int group = 0; group < kSpare + N / 8; group += 4) {
      const float low = halve(2, of_two_quads(group), of_two_quads(group + 1));
      const float high = group + 2 < kSpare + N / 8 ? halve(2, of_two_quads(group + 2), of_two_quads(group + 3)) : 0;
      const float sum = halve(4, low, high);
      const int distance = min(8 * (group + quad / 2 - kSpare) + own, N - 1);
      ScoreMod<kSide> mod = lines_[0].mod;  // of any pair on that column or diagonal
      mod.set_token(p_, first_token + max(-distance, 0));
      add_to_captured(p_, term(n).array, mod(p_, 0, 0, first_ + max(distance, 0)).places[n], sum);
    }
  }

  const Params& p_;
  OpenSums& open_;
  const Line<kSide> (&lines_)[2];
  const int first_;
  float sums_[kTermSlots][kGroups][2];
};

}  // namespace jaxflash::cuda
