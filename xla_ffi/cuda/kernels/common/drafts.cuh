// Draft trees in a ragged batch: a sequence's new tokens see each other by a mask, and have positions of their own.
#pragma once

#include "common/params.h"
#include "ptx/numbers.cuh"

namespace jaxflash::cuda {

// The last index below `count` that passes a test which index 0 passes, and which none passes after one has failed.
template <typename Test>
DEVICE int last_where(int count, Test test) {
  int low = 0;
#pragma unroll 1
  for (int high = count - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    test(middle) ? low = middle : high = middle - 1;
  }
  return low;
}

// What one query makes of its sequence's new tokens, which are the last keys.
struct Draft {
  Span keys{kIntMax, kIntMax};  // the new ones, if they have to be tested one by one
  int to_token;                 // from such a key to its index in arrays [batch, queries]
  int least_position;           // that the window shows
  const u8* mask = nullptr;     // the query's row, if its sequence is short enough to be a draft

  // For a token that a sequence of `length` keys owns.
  DEVICE static Draft of(const Params& p, int batch, int token, int length, int least_position) {
    const int* starts = p.query_starts + i64(batch) * (p.sequences + 1);
    const int sequence = last_where(p.sequences, [&](int s) { return starts[s] <= token; });
    const int end = starts[sequence + 1], count = end - starts[sequence];
    const bool is_draft = p.draft_mask && count <= p.draft_width;
    if (!is_draft && !p.query_positions) return {};
    const u8* row = is_draft ? p.draft_mask + (i64(batch) * p.queries + token) * p.draft_width : nullptr;
    return {{length - count, length}, batch * p.queries + end - length, least_position, row};
  }

  DEVICE int position(const Params& p, int key) const {
    return key < keys.begin || !p.query_positions ? key : p.query_positions[to_token + min(key, keys.end - 1)];
  }

  DEVICE bool shows(const Params& p, int key) const {
    if (key < keys.begin) return true;
    return (!mask || mask[min(key, keys.end - 1) - keys.begin]) && position(p, key) >= least_position;
  }
};

}  // namespace jaxflash::cuda
