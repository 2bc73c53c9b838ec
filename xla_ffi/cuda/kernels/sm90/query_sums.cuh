// dQ from inside the dK and dV kernel. The consumers pool each step's dS in shared memory. One more warpgroup, the
// adder, multiplies it by the block's keys and adds the result to a float32 buffer.
//
// Heads above 128 leave no registers for an adder. The consumers then do its work a step late, when both have written
// their dS: each takes one of the three pieces, and they take the last in turn.
#pragma once

#include "common/score_gradient.cuh"
#include "sm90/key_major.cuh"

namespace jaxflash::cuda {

// A step's dQ comes in pieces of up to 64 x 64, which is what the adder's registers hold.
inline constexpr int kPieces = KeyTile::kSlabs;
inline constexpr bool kHasAdder = kHelperRegisters > 0, kConsumersAdd = kWantsQuery && !kHasAdder;
static_assert(kWantsQuery ? kQueryTile == 64 && kWantsKey : !kHasAdder);
static_assert(!kConsumersAdd || (kPieces == 3 && kLean));

using ScoreTile = Tile<kKeyTile, kQueryTile>;

struct alignas(1024) PieceStaging {
  float4 values[4][8][32];  // by warp
};

struct QuerySumBuffers {
  Tiles<ScoreTile, kWantsQuery ? 2 : 0> d_dots;
  Tiles<PieceStaging, kWantsQuery ? 2 : 0> staging;
};

// The sums of one warp's 16 among the 64 queries that `rows_index` names.
DEVICE float* warp_sums(float* sums, int rows, int warp) { return sums + (i64(rows) * 4 + warp) * 16 * kHeadSize; }

struct QuerySums {
  QuerySumBuffers& buffers;
  Ring<2>& ring;

  DEVICE void init() const { ring.init(kConsumerWarps, kHasAdder ? 4 : kConsumerWarps); }

  // A consumer's share of a step.
  DEVICE void write(u32 use, int consumer, const u32 (&d_dots)[kQueryTile / 4]) const {
    ring.await_empty(use);
#pragma unroll
    for (int step = 0; step < kQueryTile / 16; ++step)
      buffers.d_dots[ring.stage(use)].write(d_dots + 4 * step, step, 64 * consumer);
  }

  DEVICE void publish(u32 use) const { publish_writes(ring.filled(use)); }

  // The adder's whole step.
  DEVICE void add(const KeyMajor& plan, KeyMajorControl& control, u32 use, const KeyTile& keys) const {
    ring.await_full(use);
    add_pieces<0>(plan, control.rows_of(use), use, keys);
  }

  // A consumer's part of that, with no adder. Its first product queues behind the one that gives dK, once that for dV
  // has freed its operand's registers. A branch around it would serialise them, so it runs even with no step to add.
  template <int N>
  DEVICE void start_share(float (&piece)[N], u32 use, const KeyTile& keys, int consumer, bool exists) const {
    if (exists) ring.await_full(use);
    await_products<1>();
    start_piece(piece, use, keys, consumer);
  }

  template <int N>
  DEVICE void finish_share(const KeyMajor& plan, KeyMajorControl& control, float (&piece)[N], u32 use,
                           const KeyTile& keys, int consumer) const {
    const bool has_third = use % 2 == consumer;
    await_store_reads();
    await_products<0>(piece);
    __syncwarp();
    if (!has_third) ring.release(use);
    send_piece<64>(plan, control.rows_of(use), piece, consumer, consumer);
    __syncwarp();
    if (!has_third) return;
    start_piece(piece, use, keys, 2);
    await_store_reads();
    await_products<0>(piece);
    __syncwarp();
    ring.release(use);
    send_piece<kHeadSize - 128>(plan, control.rows_of(use), piece, 2, consumer);
  }

 private:
  template <int N>
  DEVICE void start_piece(float (&piece)[N], u32 use, const KeyTile& keys, int index) const {
    begin_products();
    multiply_transpose(piece, buffers.d_dots[ring.stage(use)], 0, keys, index);
    commit_products();
  }

  // Adds a finished piece to the sums, through a staging buffer that is free.
  template <int kColumns, int N>
  DEVICE void send_piece(const KeyMajor& plan, int rows, const float (&piece)[N], int index, u32 buffer) const {
    const int warp = uniform(warp_in_warpgroup());
    float* const sums = warp_sums(plan.d_query_sums, uniform(rows), warp) + 16 * 64 * index;
    auto& staged = buffers.staging[buffer].values[warp];
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 4)
      staged[i / 4][lane_index()] = {piece[i], piece[i + 1], piece[i + 2], piece[i + 3]};
    fence_async_proxy();
    __syncwarp();
    if (elected()) {
      add_floats(sums, shared_address(staged), 16 * kColumns * sizeof(float));
      commit_stores();
    }
  }

  template <int kIndex>
  DEVICE void add_pieces(const KeyMajor& plan, int rows, u32 use, const KeyTile& keys) const {
    constexpr bool kIsLast = kIndex == kPieces - 1;
    constexpr int kColumns = kIsLast ? kHeadSize - 64 * kIndex : 64;
    float piece[round_up(kColumns, 16) / 2];
    start_piece(piece, use, keys, kIndex);
    await_store_reads<1>();
    await_products<0>(piece);
    __syncwarp();
    if constexpr (kIsLast) ring.release(use);
    send_piece<kColumns>(plan, rows, piece, kIndex, (use * kPieces + kIndex) % 2);
    if constexpr (!kIsLast) add_pieces<kIndex + 1>(plan, rows, use, keys);
  }
};

// Rounds the sums into dQ, one block for each 64 queries of a head.
extern "C" __global__ __launch_bounds__(128) void finish_queries(const __grid_constant__ Params p, float* sums) {
  await_previous_kernel();
  if constexpr (kWantsQuery) {
    const int tiles = ceil_div(p.queries, 64);
    const int head = blockIdx.x % p.heads, first = blockIdx.x / p.heads % tiles * 64,
              batch = blockIdx.x / p.heads / tiles;
    const auto* own =
        reinterpret_cast<float4*>(warp_sums(sums, rows_index(p, batch, head, first), warp_in_warpgroup()));
    float values[kHeadSize / 2];
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; i += 4) {
      const float4 four = __ldcs(own + 8 * i + lane_index());
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = first + 16 * warp_in_warpgroup() + fragment_row(row);
      Element* to = static_cast<Element*>(p.d_query) + row_index(p, batch, query, head) * kHeadSize;
      store_row<kHeadSize>(query < p.queries ? to : nullptr, values, row, dot_factor(p));
    }
  }
}

}  // namespace jaxflash::cuda
