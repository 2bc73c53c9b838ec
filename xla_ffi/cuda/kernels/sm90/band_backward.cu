// The whole backward pass on Hopper for narrow windows, with each of Q, O and dO read once.
//
// A block walks a run of tokens, kStepTokens at a time, with all heads of the group as rows. A step sees one tile of
// kBandKeys keys, so it finishes delta and dQ on chip. One consumer sums transpose(dV) and the other transpose(dK) over
// that tile; after each step the oldest keys are whole, and slide out. The keys around the border of two runs, a seam,
// get a float32 sum from each, which `join_runs` adds. Each run costs time, so there are about as many as
// multiprocessors are free.
#include "common/row_stats.cuh"
#include "sm90/counters.cuh"
#include "sm90/tile.cuh"

namespace jaxflash::cuda {

static_assert(kPlainScores && !kHasMask && !kHasDropout && kHeadSize <= 64 && kValueSize <= 64 && kConsumers == 2);
static_assert(kLead % kStepTokens == 0 && kStepTokens % 8 == 0);  // kLead: keys before a step's first token

inline constexpr int kStepRows = kStepTokens * kGroup;
inline constexpr int kSeamKeys = kBandKeys - kStepTokens;
inline constexpr int kChunks = kBandKeys / kChunkKeys;  // dP comes in chunks, for want of registers
inline constexpr int kPrefetchSteps = 2;
inline constexpr int kRollCycles = 6000;                  // within which all blocks start on a free card
inline constexpr int kBuffersFree = 1, kBuffersFull = 2;  // named barriers

// What belongs to dV has index 0, and what belongs to dK index 1.
using RowTile = Tile<kBandRows, 64>;
using BandTile = Tile<kBandKeys, 64>;

struct Shared {
  RowTile rows[2][2];  // by stage: dO and Q
  BandTile keys[2];
  RowTile out;
  BandTile values;
  Tile<kBandKeys, kBandRows> transposed[2];  // P and dS
  Ring<2> row_ring;                          // with the keys
  Ring<1> value_ring;                        // with O
  int cut;
};
static_assert(sizeof(Shared) <= kMaxSharedBytes && kStepRows <= kBandRows);

// The scratch of one run.
struct RunSums {
  float starts[2][kSeamKeys][64], ends[2][kSeamKeys][64];
  float d_sinks[kBandRows];
};

struct Run {
  int batch, kv_head, index;
  int begin, end;  // tokens
  RunSums* sums;

  DEVICE Run(const Params& p, const Band& band, const BandCut& cut) {
    kv_head = blockIdx.x % p.kv_heads, index = blockIdx.x / p.kv_heads % cut.runs;
    batch = blockIdx.x / p.kv_heads / cut.runs;
    const auto start_of = [&](int run) { return (run * cut.run_steps + min(run, cut.longer_runs)) * kStepTokens; };
    begin = start_of(index), end = min(start_of(index + 1), p.queries);
    sums = reinterpret_cast<RunSums*>(band.seams) + (i64(batch) * p.kv_heads + kv_head) * cut.runs + index;
  }

  DEVICE int first_head() const { return kv_head * kGroup; }

  // Where a key's row of dV or dK is.
  DEVICE Element* gradient(const Params& p, int side, int key) const {
    const i64 row = (i64(batch) * p.keys + key) * p.kv_heads + kv_head;
    return static_cast<Element*>(side ? p.d_key : p.d_value) + row * size(side);
  }
  DEVICE static int size(int side) { return side ? kHeadSize : kValueSize; }
};

DEVICE int first_key_of(int token) { return max(token - kLead, 0); }

DEVICE void produce(const Params& p, const Band& band, Shared& shared) {
  const Run run(p, band, band.cuts[uniform(shared.cut)]);
  if (run.batch >= p.batch) return;
  const auto rows_at = [&](int token) { return token_box<Side::kQuery>(p, run.batch, run.first_head(), token); };
  const auto keys_at = [&](int token) { return token_box<Side::kKey>(p, run.batch, run.kv_head, first_key_of(token)); };
  u32 use = 0;
#pragma unroll 1
  for (int token = run.begin; token < run.end; token += kStepTokens, ++use) {
    if (const int query = token + lane_index(); lane_index() < kStepTokens && query < p.queries) {
      const i64 row = row_index(p, run.batch, query, run.first_head());
      prefetch_to_l2(p.lse + row), prefetch_to_l2(p.row_max + row);
    }
    shared.row_ring.await_empty(use);
    if (elected()) {
      const u32 stage = shared.row_ring.stage(use);
      Barrier& done = shared.row_ring.filled(use);
      done.expect(2 * kStepRows * 128 + sizeof(BandTile));
      shared.rows[stage][1].load(band.query, rows_at(token), done);
      shared.keys[stage].load(band.key, keys_at(token), done);
      shared.rows[stage][0].load(band.d_out, rows_at(token), done);
    }
    shared.value_ring.await_empty(use);
    if (elected()) {
      Barrier& done = shared.value_ring.filled(use);
      done.expect(kStepRows * 128 + sizeof(BandTile));
      shared.out.load(band.out, rows_at(token), done);
      shared.values.load(band.value, keys_at(token), done);
      // Shared memory has too few stages to cover the latency of device memory.
      const int ahead = token + kPrefetchSteps * kStepTokens;
      if (ahead < run.end) {
        RowTile::prefetch(band.out, rows_at(ahead));
        BandTile::prefetch(band.value, keys_at(ahead));
      }
    }
  }
}

// Writes out the first kKeys keys of a transposed sum: to `seam` those before `seam_end`, and the rest for good.
template <int kKeys, bool kMayOverhang>
DEVICE void write_keys(const Params& p, const Run& run, int side, const float (&sums)[kBandKeys / 2], int first_key,
                       float (*seam)[64], int seam_end) {
  const float scale = side ? p.scale : 1;
  const int feature = 16 * warp_in_warpgroup() + fragment_row(0), key = first_key + column_of(0);
  const u32 key_stride = p.kv_heads * Run::size(side);
  Element* const gradient = run.gradient(p, side, key) + feature;
#pragma unroll
  for (int first = 0; first < kKeys / 2; first += 4) {
    if (first_key + 2 * first < seam_end) {
      float (*own)[64] = seam + (key + 2 * first - (seam_end - kSeamKeys));
#pragma unroll
      for (int i = 0; i < 4; ++i) own[i % 2][feature + 8 * row_of(i)] = sums[first + i] * scale;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool is_feature = (kHeadSize == 64 && kValueSize == 64) || feature + 8 * row_of(i) < Run::size(side);
        if (is_feature && (!kMayOverhang || key + 2 * first + i % 2 < p.keys))
          (gradient +
           (2 * first + i % 2) * key_stride)[8 * row_of(i)] = {u16(pack<Element>(sums[first + i] * scale, 0))};
      }
    }
  }
}

struct OwnRow {
  int token, head;  // the token is beyond every array in rows that the group leaves over
};

DEVICE int step_row(int consumer, int index) { return 64 * consumer + 16 * warp_in_warpgroup() + fragment_row(index); }

DEVICE OwnRow own_row(const Run& run, int consumer, int index, int first_token) {
  const u32 row = step_row(consumer, index);
  return {row < kStepRows ? first_token + int(row / kGroup) : kMaxOffset, run.first_head() + int(row % kGroup)};
}

// Writes the transposes of this consumer's P and dS to shared memory, and leaves dS in `d_dots` too.
DEVICE void differentiate(const Params& p, const Run& run, Shared& shared, int consumer, u32 use, int token,
                          u32 (&d_dots)[kBandKeys / 4], float (&d_sinks)[2]) {
  const u32 stage = shared.row_ring.stage(use);
  const RowTile& d_out = shared.rows[stage][0];
  float dots[kBandKeys / 2], d_weights[kChunks][kChunkKeys / 2];
  shared.row_ring.await_full(use);
  begin_products();
  multiply_by_transpose(dots, shared.rows[stage][1], 64 * consumer, shared.keys[stage]);
  commit_products();

  Line<Side::kQuery> lines[2];
  RowStats stats[2];
  float out_dots[2] = {};
  shared.value_ring.await_full(use);
  add_row_dots(out_dots, d_out, shared.out, 64 * consumer);
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    const auto [query, head] = own_row(run, consumer, index, token);
    lines[index].set_token(p, run.batch, query);
    stats[index] =
        RowStats::of(p, run.batch, query, Residuals::of(p, run.batch, query, head), quad_sum(out_dots[index]));
    d_sinks[index] -= stats[index].sink_weight(sink_of(p, run.batch, head)) * stats[index].delta;
  }

  const auto start_chunk = [&](int chunk) {
    begin_products();
    multiply_by_transpose(d_weights[chunk], d_out, 64 * consumer,
                          RowsOf<kChunkKeys, BandTile>{shared.values, chunk * kChunkKeys});
    commit_products();
  };
  start_chunk(0);
  await_products<1>(dots);
  hide_edges<kBandKeys, kStepTokens>(p, dots, lines, first_key_of(token));
  recentre(p, dots, stats, [&](int index) {
    const auto [query, head] = own_row(run, consumer, index, token);
    return QueryPlace{run.batch, query, head};
  });
  named_sync(kBuffersFree, 256);

#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    constexpr int kValues = kChunkKeys / 2, kSteps = kChunkKeys / 16;
    float weights[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) weights[i] = stats[row_of(i)].weight(p, dots[chunk * kValues + i]);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      u32 pairs[4];
#pragma unroll
      for (int i = 8 * step; i < 8 * step + 8; i += 2) pairs[i / 2 % 4] = pack<Element>(weights[i], weights[i + 1]);
      shared.transposed[0].write_transposed(pairs, chunk * kSteps + step, consumer);
    }

    await_products<0>(d_weights[chunk]);
    u32* const own_d_dots = d_dots + chunk * kValues / 2;
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const float delta = stats[row_of(i)].delta;
      own_d_dots[i / 2] =
          pack<Element>(weights[i] * (d_weights[chunk][i] - delta), weights[i + 1] * (d_weights[chunk][i + 1] - delta));
    }
    chunk + 1 < kChunks ? start_chunk(chunk + 1) : shared.value_ring.release(use);
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      shared.transposed[1].write_transposed(own_d_dots + 4 * step, chunk * kSteps + step, consumer);
  }
}

DEVICE void consume(const Params& p, const Band& band, Shared& shared, int consumer) {
  const Run run(p, band, band.cuts[uniform(shared.cut)]);
  if (run.batch >= p.batch) return;
  float sums[kBandKeys / 2] = {}, d_sinks[2] = {};
  u32 use = 0;
  int token = run.begin;
#pragma unroll 1
  for (; token < run.end; token += kStepTokens, ++use) {
    const u32 stage = shared.row_ring.stage(use);
    u32 d_dots[kBandKeys / 4];
    float d_query[32];
    differentiate(p, run, shared, consumer, use, token, d_dots, d_sinks);
    fence_async_proxy();
    begin_products(d_dots);
    multiply(d_query, d_dots, shared.keys[stage]);
    commit_products();
    named_sync(kBuffersFull, 256);
    begin_products(sums);
    multiply_transposes_add<kStepRows>(sums, shared.rows[stage][consumer], shared.transposed[consumer]);
    commit_products();

    await_products<1>(d_query);
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const auto [query, head] = own_row(run, consumer, index, token);
      Element* to = static_cast<Element*>(p.d_query) + row_index(p, run.batch, query, head) * kHeadSize;
      store_row<kHeadSize>(query < p.queries ? to : nullptr, d_query, index, p.scale);
    }
    await_products<0>(sums);
    shared.row_ring.release(use);

    if (token < kLead) continue;  // the tile stays at the first key
    const int seam_end = run.index ? run.begin - kLead + kSeamKeys : 0;
    write_keys<kStepTokens, kLead == 0>(p, run, consumer, sums, token - kLead, run.sums->starts[consumer], seam_end);
#pragma unroll
    for (int i = 0; i < kBandKeys / 2; ++i) sums[i] = i < kSeamKeys / 2 ? sums[i + kStepTokens / 2] : 0;
  }

  const int first_key = first_key_of(token), seam_end = run.end < p.queries ? first_key + kSeamKeys : 0;
  write_keys<kSeamKeys, true>(p, run, consumer, sums, first_key, run.sums->ends[consumer], seam_end);
  if (lane_index() % 4 == 0) {
#pragma unroll
    for (int index = 0; index < 2; ++index) run.sums->d_sinks[step_row(consumer, index)] = d_sinks[index];
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void backward_band(const __grid_constant__ Params p,
                                                                        const __grid_constant__ Band band) {
  Shared& shared = block_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.row_ring.init(1, kConsumerWarps);
    shared.value_ring.init(1, kConsumerWarps);
  }
  if constexpr (kStepRows < kBandRows) {  // the rows left over are summed too
    for (int i = threadIdx.x; i < sizeof(shared.rows) / 16; i += kThreads)
      reinterpret_cast<uint4*>(shared.rows)[i] = {};
  }
  await_previous_kernel();
  if (threadIdx.x == 32) {
    if (band.counters) answer_roll(*band.counters);
    shared.cut = band.counters ? choose_cut(*band.counters, band.multiprocessors, kRollCycles) : 0;
  }
  split_roles(
      [&](int warp) {
        if (warp == 0) produce(p, band, shared);
      },
      [&](int consumer) { consume(p, band, shared, consumer); });
}

// One block for each run. It adds up the seam at the run's start or, for the first run, the gradient of the sinks.
extern "C" __global__ __launch_bounds__(1024) void join_runs(const __grid_constant__ Params p,
                                                             const __grid_constant__ Band band) {
  await_previous_kernel();
  const BandCut& cut = band.cuts[chosen_cut(band.counters)];
  const Run run(p, band, cut);
  if (run.batch >= p.batch) return;
  if (run.index == 0) {
    const int head = threadIdx.x / 32;
    if (!p.d_sinks || head >= kGroup) return;
    float sum = 0;
#pragma unroll 8
    for (int i = lane_index(); i < cut.runs * kStepTokens; i += 32)
      sum += run.sums[i / kStepTokens].d_sinks[i % kStepTokens * kGroup + head];
    sum = warp_sum(sum);
    if (lane_index() == 0) p.d_sinks[i64(run.batch) * p.heads + run.first_head() + head] = sum;
    return;
  }
#pragma unroll
  for (int first = 0; first < 2 * kSeamKeys * 16; first += 1024) {
    const int i = first + threadIdx.x, side = i / (kSeamKeys * 16), row = i / 16 % kSeamKeys, feature = i % 16 * 4;
    const int key = run.begin - kLead + row;
    if (side > 1 || key >= p.keys || feature >= Run::size(side)) continue;
    const float4 a = __ldg(reinterpret_cast<const float4*>(&run.sums[-1].ends[side][row][feature]));
    const float4 b = __ldg(reinterpret_cast<const float4*>(&run.sums->starts[side][row][feature]));
    *reinterpret_cast<uint2*>(run.gradient(p, side, key) + feature) = {pack<Element>(a.x + b.x, a.y + b.y),
                                                                       pack<Element>(a.z + b.z, a.w + b.w)};
  }
}

}  // namespace jaxflash::cuda
