// dQ from inside the dK and dV kernel. The consumers pool each step's dS in shared memory, multiply it by the block's
// keys one step later (so that neither waits for the other), and add the result to a float32 buffer.
#pragma once

#include "sm90/key_major.cuh"

namespace jaxflash::cuda {

// A step's dQ comes in pieces of 64 x 64. Two consumers take one each, or a single one in turn.
inline constexpr int kPieces = kQueryTile / 64 * KeyTile::kSlabs;
inline constexpr int kPieceFloats = 64 * 64;
static_assert(!kWantQuery || (kConsumers == 2 && kWantKey && (kPieces == 1 || kPieces == 2)));

using ScoreTile = Tile<kKeyTile, kQueryTile>;

struct alignas(1024) PieceStaging {
  float4 values[kConsumerWarps][8][32];
};

struct QuerySumBuffers {
  Tiles<ScoreTile, kWantQuery ? kScoreStages : 0> d_dots;
  Tiles<PieceStaging, kWantQuery && kStagesSums> staging;
};

using ScoreRing = Ring<kScoreStages>;

DEVICE void init_score_ring(ScoreRing& ring) { ring.init(kConsumerWarps, 4 * kPieces); }

// Where the pieces of the 64 queries from `query` start.
DEVICE float* query_sums_at(const Params& p, float* sums, int batch, int head, int query) {
  return sums + RowStats::index(p, batch, head, query) * (64 * KeyTile::kSlabs);
}

struct QuerySums {
  QuerySumBuffers& buffers;
  ScoreRing& ring;
  const int consumer;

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

  DEVICE void multiply(u32 use, const KeyTile& keys, float (&piece)[32]) const {
    ring.await_full(use);
    begin_products();
    multiply_transpose(piece, buffers.d_dots[ring.stage(use)], kQueryTile == 128 ? consumer : 0, keys,
                       KeyTile::kSlabs == 2 ? consumer : 0);
    commit_products();
  }

  // `sums` is from query_sums_at for that step.
  DEVICE void add(u32 use, float* sums, const float (&piece)[32]) const {
    ring.release(use);
    const int warp = uniform(warp_in_warpgroup());
    float* own = sums + (kPieces == 2 ? consumer * kPieceFloats : 0) + warp * kPieceFloats / 4;
    if constexpr (kStagesSums) {
      auto& staged = buffers.staging[0].values[4 * consumer + warp];
      await_store_reads();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 32; i += 4) staged[i / 4][lane_index()] = {piece[i], piece[i + 1], piece[i + 2], piece[i + 3]};
      fence_async_proxy();
      __syncwarp();
      if (elected()) {
        add_floats(own, shared_address(staged), sizeof(staged));
        commit_stores();
      }
    } else {
#pragma unroll
      for (int i = 0; i < 32; i += 4)
        atomic_add(own + 32 * i + 4 * lane_index(), piece[i], piece[i + 1], piece[i + 2], piece[i + 3]);
    }
  }
};

// Rounds the sums into dQ, one block for each 64 queries of a head.
extern "C" __global__ __launch_bounds__(128) void finish_queries(const __grid_constant__ Params p, float* sums) {
  if constexpr (kWantQuery) {
    const int tiles = ceil_div(p.queries, 64);
    const int head = blockIdx.x % p.heads, first = blockIdx.x / p.heads % tiles * 64, batch = blockIdx.x / p.heads / tiles;
    const float4* own = reinterpret_cast<float4*>(query_sums_at(p, sums, batch, head, first));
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
      store_row<kHeadSize>(query < p.queries ? to : nullptr, values, row, kPlainScale ? p.scale : 1);
    }
  }
}

}  // namespace jaxflash::cuda
