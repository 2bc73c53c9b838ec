// dQ from inside the dK and dV kernel. The consumers pool each step's dS in shared memory, multiply it by the block's
// keys one step later (so that neither waits for the other), and add the result to a float32 buffer.
#pragma once

#include "sm90/key_major.cuh"

namespace jaxflash::cuda {

// A step's dQ comes in pieces of 64 x 64. Two consumers take one each, or a single one in turn.
inline constexpr int kPieces = KeyTile::kSlabs;
inline constexpr int kPieceFloats = 64 * 64;
static_assert(!kWantQuery || (kConsumers == 2 && kQueryTile == 64 && kWantKey && kPieces <= 2));

// With kAddsLate a piece is added during the next step's first product. Every step then multiplies one, since ptxas
// needs that to be unconditional; an item's first is of stale memory, and is dropped.
static_assert(!kAddsLate || (kWantQuery && kPieces == 2));

using ScoreTile = Tile<kKeyTile, kQueryTile>;

struct alignas(1024) PieceStaging {
  float4 values[kConsumerWarps][8][32];
};

struct QuerySumBuffers {
  Tiles<ScoreTile, kWantQuery ? 2 : 0> d_dots;
  Tiles<PieceStaging, kWantQuery> staging;
};

using ScoreRing = Ring<2>;

DEVICE void init_score_ring(ScoreRing& ring) { ring.init(kConsumerWarps, 4 * kPieces); }

DEVICE int rows_index(const Params& p, int batch, int head, int query) {
  return (batch * p.heads + head) * (u32(p.padded_queries) / 64) + u32(query) / 64;
}

struct QuerySums {
  const Params& p;
  const KeyMajor& plan;
  QuerySumBuffers& buffers;
  ScoreRing& ring;
  const KeyTile& keys;
  const int consumer;
  int latest_rows = -1;  // which 64 queries, among those of all heads, the latest step had
  int piece_rows = -1;   // and which `piece` has, until it is added
  float product[32], piece[32];

  DEVICE void write(u32 use, const u32 (&d_dots)[kQueryTile / 4]) const {
    ring.await_empty(use);
#pragma unroll
    for (int step = 0; step < kQueryTile / 16; ++step)
      buffers.d_dots[ring.stage(use)].write(d_dots + 4 * step, step, 64 * consumer);
  }

  DEVICE void publish(u32 use) const {
    fence_async_proxy();
    __syncwarp();
    if (elected()) ring.filled(use).arrive();
  }

  DEVICE bool has_piece(u32 use) const { return kPieces == 2 || use % 2 == consumer; }

  DEVICE void note_step(int batch, int head, int query) { latest_rows = rows_index(p, batch, head, query); }

  // `use` is the step noted last.
  DEVICE void start_piece(u32 use) {
    if (!kAddsLate || latest_rows >= 0) ring.await_full(use);
    begin_products();
    multiply_transpose(product, buffers.d_dots[ring.stage(use)], 0, keys, kPieces == 2 ? consumer : 0);
    commit_products();
  }

  DEVICE void finish_piece(u32 use) {
    await_products<0>(product);
    // Scaling here makes a real copy, without which ptxas would have the next product wait for the late addition.
#pragma unroll
    for (int i = 0; i < 32; ++i) piece[i] = kAddsLate ? product[i] * (kPlainScale ? p.scale : 1) : product[i];
    if (!kAddsLate || latest_rows >= 0) ring.release(use);
    piece_rows = latest_rows;
  }

  // Adds the finished piece to the sums, if there is one.
  DEVICE void add_piece() {
    if (kAddsLate && piece_rows < 0) return;
    const int warp = uniform(warp_in_warpgroup());
    float* own = plan.d_query_sums + (i64(piece_rows) * kPieces + (kPieces == 2 ? consumer : 0)) * kPieceFloats;
    auto& staged = buffers.staging[0].values[4 * consumer + warp];
    await_store_reads();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 32; i += 4) staged[i / 4][lane_index()] = {piece[i], piece[i + 1], piece[i + 2], piece[i + 3]};
    fence_async_proxy();
    __syncwarp();
    if (elected()) {
      add_floats(own + warp * kPieceFloats / 4, shared_address(staged), sizeof(staged));
      commit_stores();
    }
    piece_rows = -1;
  }
};

// Rounds the sums into dQ, one block for each 64 queries of a head.
extern "C" __global__ __launch_bounds__(128) void finish_queries(const __grid_constant__ Params p, float* sums) {
  if constexpr (kWantQuery) {
    const int tiles = ceil_div(p.queries, 64);
    const int head = blockIdx.x % p.heads, first = blockIdx.x / p.heads % tiles * 64,
              batch = blockIdx.x / p.heads / tiles;
    const float4* own =
        reinterpret_cast<float4*>(sums + i64(rows_index(p, batch, head, first)) * kPieces * kPieceFloats);
    float values[32 * KeyTile::kSlabs];
#pragma unroll
    for (int i = 0; i < 32 * KeyTile::kSlabs; i += 4) {
      const float4 four = __ldcs(own + (i / 32 * 4 + warp_in_warpgroup()) * 256 + i % 32 * 8 + lane_index());
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = first + 16 * warp_in_warpgroup() + fragment_row(row);
      Element* to = static_cast<Element*>(p.d_query) + row_index(p, batch, query, head) * kHeadSize;
      store_row<kHeadSize>(query < p.queries ? to : nullptr, values, row, kPlainScale && !kAddsLate ? p.scale : 1);
    }
  }
}

}  // namespace jaxflash::cuda
