// What the forward and dQ kernels share: a block takes 64 rows of queries for each consumer, and walks their keys
// from the last tile to the first. A row is a (token, head) pair, so that the heads of a group share each key tile.
#pragma once

#include "common/softmax.cuh"
#include "sm90/fp8_values.cuh"
#include "sm90/key_source.cuh"
#include "sm90/moving.cuh"
#include "sm90/schedule.cuh"

namespace jaxflash::cuda {

using KeyTile = Moving<Tile<kKeyTile, kHeadWidth>, kKeysMove>;
using ValueTile = Either<kFp8, Fp8Values, Moving<Tile<kKeyTile, kValueWidth>, kValuesMove>>;
using BiasTile = Tile<64 * kConsumers, kKeyTile>;

inline constexpr int kWideningWarps = kEightBits ? kKeyTile / 32 : 0;  // see sm90/widening.cuh

// What the copy engine fills of a tile of keys or values.
template <typename T>
DEVICE auto& as_stored(T& tile) {
  return reinterpret_cast<Either<kEightBits, Tile<T::kRows, round_up(T::kColumns / 2, 16)>, T>&>(tile);
}

struct Work {
  int batch, first_head, first_token;
  int first_key;  // of the first tile walked
  int tiles;      // negative when there is no more work
};

struct KeyStep {
  int first_key;
  bool mixed;
};

// `Rows` holds one consumer's inputs. Its result is written over them, and stored from there.
template <typename Rows>
struct QueryMajorShared {
  static constexpr int kBiasRing = kBiasStages ? kBiasStages : 1;

  Rows rows[kQueryStages][kConsumers];
  KeyTile keys[kKeyStages];
  Tiles<ValueTile, kValuesInKeys ? 0 : kKeyStages> values;
  Tiles<BiasTile, kBiasStages> bias;
  Ring<kQueryStages> row_ring;
  Barrier results[kQueryStages];
  Ring<kKeyStages> key_ring, value_ring;
  Ring<kBiasRing> bias_ring;
  Barrier landed[2][kEightBits ? kKeyStages : 1];  // keys and values that have yet to be widened
  Work work[kQueryStages];
  KeyStep steps[kKeyStages];  // with a boolean mask, which makes the walk irregular
  Task tasks[kQueryStages];
  // For each warp, what the fp8 kernel has no registers for.
  Span open[kFp8 ? kConsumerWarps : 1];  // the keys that all of its rows see
  int folds[kFp8 ? kConsumerWarps : 1];  // its `RowScales::fold`

  // What a kernel keeps in the shared memory after this.
  template <typename T>
  DEVICE T& spare() {
    static_assert(sizeof(*this) + sizeof(T) <= kMaxSharedBytes);
    return *reinterpret_cast<T*>(this + 1);
  }

  DEVICE void init() {
    static_assert(sizeof(*this) <= kMaxSharedBytes);
    if (threadIdx.x != 0) return;
    row_ring.init(1, 1);
    for (Barrier& written : results) written.init(kConsumerWarps + kWideningWarps);
    key_ring.init(max(kWideningWarps, 1), kConsumerWarps);
    value_ring.init(max(kWideningWarps, 1), kConsumerWarps);
    for (int stage = 0; kEightBits && stage < kKeyStages; ++stage) landed[0][stage].init(1), landed[1][stage].init(1);
    if constexpr (kBiasStages) bias_ring.init(1, kConsumerWarps);
  }
};

// The keys that a task walks, of those that its queries see. Splits take runs of whole tiles.
DEVICE Span keys_of_task(const Params& p, const Task& task, Span seen) {
  constexpr int kAlignment = kBatchInvariant || kHasMaskMod ? kKeyTile : kPaged ? kBoxKeys : 1;
  const int begin =
      tile_start(p, task.batch, task.tokens.begin, seen.begin, kAlignment, kBatchInvariant && kHasSegments);
  const u32 tiles = ceil_div(seen.end - begin, kKeyTile), each = tiles / task.splits,
            longer = tiles - each * task.splits;
  const auto start = [&](u32 split) { return begin + int(split * each + min(split, longer)) * kKeyTile; };
  return {start(task.split), start(task.split + 1)};
}

template <typename Rows>
DEVICE void produce_query_major(const Params& p, const QueryMajor& plan, QueryMajorShared<Rows>& shared) {
  const int tokens = kConsumers * plan.warpgroup_tokens;
  u32 item = 0, use = 0;
  Assignment assigned;
  Task task;
#pragma unroll 1
  for (int round = 0;
       kTasks ? assign(plan.schedule, plan.tasks, assigned, task) : assign(plan.schedule, round, assigned);
       ++round, ++item) {
    const int batch = assigned.batch, head = assigned.part * plan.packed_heads;
    const int token = kTasks ? task.tokens.begin : (plan.schedule.tiles - 1 - assigned.rank) * tokens;
    const Span own{token, kTasks ? task.tokens.end : token + tokens}, seen = shown_to<Side::kQuery>(p, batch, own);
    const Span span = kTasks ? keys_of_task(p, task, seen) : seen;
    // Bias tiles start on 16 bytes, and a `mask_mod` is quickest on whole blocks of keys.
    constexpr int kAlignment = kTasks ? 1 : kFp8 ? kFp8Keys : kHasMaskMod ? kKeyTile : kBiasStages ? 8 : 1;
    const int begin = span.begin / kAlignment * kAlignment;
    const int steps = ceil_div(span.end - begin, kKeyTile), first_key = begin + (steps - 1) * kKeyTile;
    const auto content = [&](int step) {
      const int key = first_key - step * kKeyTile;
      u32 content = 0;
#pragma unroll 1
      for (int other = head; other < head + (mask_varies_by_head(p) ? plan.packed_heads : 1); ++other)
        content |= tile_content(p, batch, other, own, {key, key + kKeyTile});
      return content;
    };
    const int tiles = count_unmasked(steps, content);

    Rows::prefetch_stats(p, batch, head, token, tokens);
    if (kQueryStages == 1 && elected()) {  // since the load itself has to wait for the previous result
      Coordinates at = token_box<Side::kQuery>(p, batch, head, token);
#pragma unroll 1
      for (int consumer = 0; consumer < kConsumers; ++consumer, at.x[2] += plan.warpgroup_tokens)
        Rows::prefetch(plan, at);
    }
    shared.row_ring.await_empty(item);
    if (elected()) {
      const u32 stage = shared.row_ring.stage(item);
      Barrier& done = shared.row_ring.filled(item);
      shared.work[stage] = {batch, head, token, first_key, tiles};
      if constexpr (kTasks) shared.tasks[stage] = task;
      const int busy = kTasks ? ceil_div(task.tokens.end - token, plan.warpgroup_tokens) : kConsumers;
      done.expect(Rows::kLoadedSlabs * 128 * (busy * plan.warpgroup_tokens) * plan.packed_heads);
      Coordinates at = token_box<Side::kQuery>(p, batch, head, token);
#pragma unroll 1
      for (int consumer = 0; consumer < busy; ++consumer, at.x[2] += plan.warpgroup_tokens)
        shared.rows[stage][consumer].load(plan, at, done);
    }

    const int kv_head = divide(head, plan.group).quotient;
    const KeySource<kKeyTile> source(p, batch, kTasks ? task.sequence : 0, kv_head, seen);
    const int bias_plane = kBiasStages ? plane_index(p.bias_strides, batch, head) : 0;
    for_unmasked(steps, content, [&](int step, bool mixed) {
      const int key = first_key - step * kKeyTile;
      const u32 stage = shared.key_ring.stage(use);
      const auto place = source.locate(p, key);
      if (mixed) prefetch_key_mask(p, batch, key, kKeyTile);
      shared.key_ring.await_empty(use);
      Barrier& has_keys = kEightBits ? shared.landed[0][stage] : shared.key_ring.filled(use);
      place.load(as_stored(shared.keys[stage]), plan.key, has_keys, [&] {
        if constexpr (kHasMask) shared.steps[stage] = {key, mixed};
      });
      if constexpr (kBiasStages) {
        shared.bias_ring.await_empty(use);
        if (elected()) {
          Barrier& done = shared.bias_ring.filled(use);
          done.expect(sizeof(BiasTile));
          shared.bias[shared.bias_ring.stage(use)].load(plan.bias, {key, token, bias_plane}, done);
        }
      }
      if constexpr (!kValuesInKeys) shared.value_ring.await_empty(use);
      if constexpr (!kFp8 && !kValuesInKeys) {
        Barrier& has_values = kEightBits ? shared.landed[1][stage] : shared.value_ring.filled(use);
        place.load(as_stored(shared.values[stage]), plan.value, has_values, [] {});
      } else if (kFp8 && elected()) {
        shared.value_ring.filled(use).expect(sizeof(ValueTile));
        const Fp8Values* const from = Fp8Values::stored(p, plan, batch, kv_head, key);
        load_bytes(shared_address(&shared.values[stage]), from, sizeof(ValueTile), shared.value_ring.filled(use));
      }
      ++use;
    });
  }
  shared.row_ring.await_empty(item);
  if (elected()) {
    shared.work[shared.row_ring.stage(item)].tiles = -1;
    shared.row_ring.filled(item).arrive();
  }
}

// Multiplies each value by its key's scale.
DEVICE void scale_columns(float (&values)[kKeyTile / 2], const float* scales) {
#pragma unroll
  for (int i = 0; i < kKeyTile / 2; i += 2) {
    const float2 pair = *reinterpret_cast<const float2*>(scales + column_of(i));
    values[i] = __fmul_rn(values[i], pair.x), values[i + 1] = __fmul_rn(values[i + 1], pair.y);
  }
}

// A consumer's side of the walk.
template <typename Rows>
struct QueryWalk {
  const Params& p;
  const QueryMajor& plan;
  QueryMajorShared<Rows>& shared;
  const int consumer;
  u32 item = 0, use = 0;
  int tiles;       // that the block walks
  int begin, end;  // those among them that this consumer's rows can see
  int first_key;
  Line<Side::kQuery> lines[2];

  DEVICE const Work& work() const { return shared.work[shared.row_ring.stage(item)]; }
  DEVICE Rows& rows() const { return shared.rows[shared.row_ring.stage(item)][consumer]; }
  DEVICE int first_token() const { return work().first_token + consumer * plan.warpgroup_tokens; }
  DEVICE int kv_head() const { return divide(work().first_head, plan.group).quotient; }
  DEVICE int kv_head_index() const { return work().batch * p.kv_heads + kv_head(); }  // in [batch, KV heads]
  DEVICE const Task& task() const { return shared.tasks[shared.row_ring.stage(item)]; }
  DEVICE int own_tokens() const {
    return kTasks ? min(task().tokens.end - first_token(), plan.warpgroup_tokens) : plan.warpgroup_tokens;
  }

  // The token is beyond every array in rows that the packing or the task leaves over.
  DEVICE QueryPlace row(int index) const {
    const int row = kFp8 ? own_first_row() + 8 * index : 16 * warp_in_warpgroup() + fragment_row(index);
    const int token = row * plan.row_to_token >> 16, head = row - token * plan.packed_heads;
    return {work().batch, token < own_tokens() ? first_token() + token : kMaxOffset, work().first_head + head};
  }

  // Waits for the next rows, and returns false if there are none.
  DEVICE bool await_rows() {
    shared.row_ring.await_full(item);
    tiles = uniform(work().tiles);
    first_key = uniform(work().first_key);
    return tiles >= 0;
  }

  // Like `await_rows`, and finds what they can see.
  DEVICE bool next() {
    if (!await_rows()) return false;
    begin = 0, end = tiles;
    if constexpr (kHasMask && kTasks) end = uniform(own_tokens() > 0 ? tiles : 0);
    if (!kHasMask && (kTasks || tiles > 1)) {
      Span own = reach_of_tile<Side::kQuery, kHasSegments>(p, work().batch, first_token(), own_tokens());
      if constexpr (kTasks) {
        own = {max(own.begin, first_key - (tiles - 1) * kKeyTile), min(own.end, first_key + kKeyTile)};
        if (own.begin >= own.end) own = {};
      }
      const auto tile_of = [&](int key) { return int(u32(first_key + kKeyTile - 1 - key) / kKeyTile); };
      begin = uniform(own.end ? tile_of(own.end - 1) : 0);
      end = uniform(own.end ? tile_of(own.begin) + 1 : 0);
    }
    find_lines();
    return true;
  }

  DEVICE void find_lines() {
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const auto [batch, token, head] = row(index);
      lines[index].set_token(p, batch, token);
      lines[index].set_head(p, batch, head);
    }
  }

  DEVICE KeyTile& keys(u32 which) const { return shared.keys[shared.key_ring.stage(which)]; }
  DEVICE ValueTile& values(u32 which) const {
    return kValuesInKeys ? reinterpret_cast<ValueTile&>(keys(which)) : shared.values[shared.value_ring.stage(which)];
  }

  // Valid from the arrival of the current keys until their release.
  DEVICE KeyStep step(int tile) const {
    if constexpr (!kHasMask) return {first_key - tile * kKeyTile, false};
    const KeyStep step = shared.steps[shared.key_ring.stage(use)];
    return {uniform(step.first_key), bool(uniform(step.mixed))};
  }

  // Lets a tile that these rows cannot see go by.
  DEVICE void skip() {
    shared.key_ring.await_full(use);
    shared.key_ring.release(use);
    if constexpr (kBiasStages) {
      shared.bias_ring.await_full(use);
      shared.bias_ring.release(use);
    }
    shared.value_ring.await_full(use);
    shared.value_ring.release(use);
    ++use;
  }

  // Calls visit(i, bias of value i, bias of value i + 1) for each pair of values in the current tile.
  template <typename Visit>
  DEVICE void with_bias(int key, Visit visit) {
    if constexpr (kBiasStages) shared.bias_ring.await_full(use);
#pragma unroll
    for (int first = 0; first < kKeyTile / 2; first += 8) {
      u32 pairs[4];
      if constexpr (kBiasStages) shared.bias[shared.bias_ring.stage(use)].read(pairs, first / 8, 64 * consumer);
#pragma unroll
      for (int i = first; i < first + 8; i += 2) {
        if constexpr (kBiasStages) {
          const float2 bias = unpack<BiasElement>(pairs[i / 2 % 4]);
          visit(i, bias.x, bias.y);
        } else {
          visit(i, lines[row_of(i)].bias(p, key + column_of(i)), lines[row_of(i)].bias(p, key + column_of(i + 1)));
        }
      }
    }
  }

  // An arrival may overtake this warp's loads, and let the copy engine overwrite the tile under them. So call this only
  // after waiting for a product that used what was loaded, or after a proxy fence, which is much slower.
  DEVICE void release_bias(u32 which) {
    if constexpr (kBiasStages) shared.bias_ring.release(which);
  }

  // Stores the result, each row times its factor, and moves on.
  template <int N>
  DEVICE void store(const float (&result)[N], const float (&factors)[2]) {
    rows().result().slice(own_slice()).template write_all<Element>(result, factors);
    fence_async_proxy();
    finish();
  }

  // Moves on. What the rows' buffer holds is stored, if the kernel has a result.
  DEVICE void finish() {
    __syncwarp();
    if (elected()) shared.results[shared.row_ring.stage(item)].arrive();
    ++item;
  }
};

// Stores the consumers' results, and then hands their buffers back to the producer.
template <typename Rows>
DEVICE void store_query_major(const QueryMajor& plan, QueryMajorShared<Rows>& shared) {
  if (!elected()) return;
#pragma unroll 1
  for (u32 item = 0;; ++item) {
    const u32 stage = shared.row_ring.stage(item);
    shared.row_ring.await_full(item);
    const Work& work = shared.work[stage];
    if (work.tiles < 0) return;
    shared.results[stage].wait(item / kQueryStages % 2);
    Coordinates at{0, work.first_head, work.first_token, 0, work.batch};
#pragma unroll 1
    for (int consumer = 0; Rows::kHasResult && consumer < kConsumers; ++consumer, at.x[2] += plan.warpgroup_tokens)
      shared.rows[stage][consumer].result().store(plan.result, at);
    commit_stores();
    await_store_reads();
    shared.row_ring.empty[stage].arrive();
  }
}

// A kernel's whole body. Calls kConsume(p, plan, shared, consumer) in each consumer, and for an 8-bit cache
// kWiden(p, plan, shared) in one more warpgroup.
template <typename Rows, auto kConsume, auto kWiden = nullptr>
DEVICE void run_query_major(const Params& p, const QueryMajor& plan) {
  auto& shared = block_memory<QueryMajorShared<Rows>>();
  if (threadIdx.x == 32) {
    prefetch_map(&plan.query), prefetch_map(&plan.key), prefetch_map(&plan.value);
    if constexpr (Rows::kHasResult) prefetch_map(&plan.result);
  }
  shared.init();
  split_roles(
      [&](int warp) {
        if (warp == 0) produce_query_major(p, plan, shared);
        if (warp == 1) store_query_major(plan, shared);
      },
      [&](int consumer) { kConsume(p, plan, shared, consumer); },
      [&] {
        if constexpr (kEightBits) kWiden(p, plan, shared);
      });
}

}  // namespace jaxflash::cuda
