// Tiles of 16-bit numbers in shared memory, and the products over them.
#pragma once

#include "common/slices.cuh"
#include "ptx/copy.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/pipeline.cuh"

namespace jaxflash::cuda {

// Head sizes as the products see them. The copy engine fills the columns beyond the real size with zeros.
inline constexpr int kHeadWidth = round_up(kHeadSize, 16), kValueWidth = round_up(kValueSize, 16);

// Where the tokens from `token` of one head are in a tensor map that cuts its array off at a length.
// sm90_maps.cc explains the axes.
template <Side kSide>
DEVICE Coordinates token_box(const Params& p, int batch, int head, int token) {
  if (!lengths_of<kSide>(p)) return {0, head, token, 0, batch};
  const int tokens = length<kSide>(p, batch);
  return {0, head, kCutAxis - tokens + token, batch * capacity<kSide>(p) + tokens, kCutAxis};
}

// Slabs of 64 columns under the 128-byte swizzle: 16-byte chunk c of row r lies at position c ^ r % 8.
template <int kRowCount, int kColumnCount>
struct alignas(1024) Tile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount, kSlabs = ceil_div(kColumns, 64);
  static constexpr u32 kSlabBytes = kRows * 128;
  static_assert(kRows % 8 == 0 && kColumns % 16 == 0);

  u8 bytes[kSlabs * kSlabBytes];

  DEVICE u32 address(int row = 0, int slab = 0) const { return shared_address(this) + slab * kSlabBytes + row * 128; }

  DEVICE auto& slice(int index) {
    using Part = Slice<kColumns>;
    return *reinterpret_cast<Tile<kRows, Part::kWidth>*>(bytes + Part::start(index) / 64 * kSlabBytes);
  }

  DEVICE void load(const TensorMap& map, Coordinates at, Barrier& done, int first_row = 0) {
    static_assert(kRows <= 256);  // the largest box
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab, at.x[0] += 64) load_box(address(first_row, slab), &map, at, done);
  }

  DEVICE static void prefetch(const TensorMap& map, Coordinates at) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab, at.x[0] += 64) prefetch_box(&map, at);
  }

  DEVICE void store(const TensorMap& map, Coordinates at) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab, at.x[0] += 64) store_box(&map, at, address(0, slab));
  }

  // This warp's 16 of the 64 rows from `first_row`, at columns 16 * step, in the layout of a product's left operand.
  DEVICE void read(u32* pairs, int step, int first_row = 0) const { load_matrices(pairs, own_rows(first_row, step)); }
  DEVICE void write(const u32* pairs, int step, int first_row = 0) { store_matrices(own_rows(first_row, step), pairs); }

  template <int N>
  DEVICE void read_all(u32 (&pairs)[N], int first_row = 0) const {
#pragma unroll
    for (int step = 0; step < N / 4; ++step) read(pairs + 4 * step, step, first_row);
  }

  // Rounds an accumulator to T, each of its two rows times a factor.
  template <typename T>
  DEVICE void write_all(const float (&values)[kColumns / 2], const float (&factors)[2], int first_row = 0) {
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      u32 pairs[4];
#pragma unroll
      for (int i = 8 * step; i < 8 * step + 8; i += 2)
        pairs[i / 2 % 4] = pack<T>(values[i] * factors[row_of(i)], values[i + 1] * factors[row_of(i)]);
      write(pairs, step, first_row);
    }
  }

  // Like `read`, of the transpose: this warp's 16 of a slab's columns, at rows 16 * step.
  DEVICE void read_transposed(u32* pairs, int step, int slab) const {
    load_matrices_transposed(pairs, own_columns(slab, step));
  }

  DEVICE void write_transposed(const u32* pairs, int step, int slab) {
    store_matrices_transposed(own_columns(slab, step), pairs);
  }

  // Descriptor offsets of the 16 columns, or the 16 rows, that a product sums over in one step.
  DEVICE static constexpr u32 columns_at(int step) { return step / 4 * kSlabBytes + step % 4 * 32; }
  DEVICE static constexpr u32 rows_at(int step) { return step * 2048; }
  DEVICE u32 described(int row = 0, int slab = 0) const { return describe(address(row, slab), kSlabBytes); }

 private:
  DEVICE u32 own_rows(int first_row, int step) const {
    const int lane = lane_index();
    const u32 first_chunk = (16 * warp_in_warpgroup() + lane % 16) * 128 + (lane / 16 ^ lane % 8) * 16;
    return ((address(first_row) + first_chunk) ^ step % 4 * 32) + step / 4 * kSlabBytes;
  }

  DEVICE u32 own_columns(int slab, int step) const {
    const int lane = lane_index(), chunk = 2 * warp_in_warpgroup() + lane / 8 % 2;
    return address(16 * step + lane / 16 * 8 + lane % 8, slab) + (chunk ^ lane % 8) * 16;
  }
};

// kRowCount rows of a tile, from a multiple of eight, as the right operand of a product.
template <int kRowCount, typename T>
struct RowsOf {
  static constexpr int kRows = kRowCount, kColumns = T::kColumns;
  const T& tile;
  int first_row;

  DEVICE static constexpr u32 columns_at(int step) { return T::columns_at(step); }
  DEVICE static constexpr u32 rows_at(int step) { return T::rows_at(step); }
  DEVICE u32 described() const { return tile.described(first_row); }
};

// This thread's share of the sums of a * b along its two rows, among the 64 from `first_row`.
template <typename T>
DEVICE void add_row_dots(float (&dots)[2], const T& a, const T& b, int first_row) {
#pragma unroll
  for (int step = 0; step < T::kColumns / 16; ++step) {
    u32 left[4], right[4];
    a.read(left, step, first_row);
    b.read(right, step, first_row);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 x = unpack<Element>(left[i]), y = unpack<Element>(right[i]);
      dots[i % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, dots[i % 2]));
    }
  }
}

// result = (64 rows of a) x transpose(b), or with kAdd result += that
template <bool kAdd = false, typename A, typename B>
DEVICE void multiply_by_transpose(float (&result)[B::kRows / 2], const A& a, int first_row, const B& b) {
  static_assert(A::kColumns == B::kColumns);
  const u32 left = a.described(first_row), right = b.described();
  wgmma<kAdd, 0, 0>(result, descriptor(left, 0), descriptor(right, 0));
#pragma unroll
  for (int step = 1; step < B::kColumns / 16; ++step)
    wgmma<1, 0, 0>(result, descriptor(left, A::columns_at(step)), descriptor(right, B::columns_at(step)));
}

// The same over the first columns of b: as many as `a` holds.
template <bool kAdd = false, int kPairs, typename B>
DEVICE void multiply_by_transpose(float (&result)[B::kRows / 2], const u32 (&a)[kPairs], const B& b) {
  static_assert(4 * kPairs <= B::kColumns);
  const u32 right = b.described();
  wgmma<kAdd, 0>(result, a, descriptor(right, 0));
#pragma unroll
  for (int step = 1; step < kPairs / 4; ++step)
    wgmma<1, 0>(result, a + 4 * step, descriptor(right, B::columns_at(step)));
}

// result = a x b, or with kAdd result += a x b
template <bool kAdd = false, typename B>
DEVICE void multiply(float (&result)[B::kColumns / 2], const u32 (&a)[B::kRows / 4], const B& b) {
  const u32 right = b.described();
  wgmma<kAdd, 1>(result, a, descriptor(right, 0));
#pragma unroll
  for (int step = 1; step < B::kRows / 16; ++step)
    wgmma<1, 1>(result, a + 4 * step, descriptor(right, B::rows_at(step)));
}

template <typename B>
DEVICE void multiply_add(float (&result)[B::kColumns / 2], const u32 (&a)[B::kRows / 4], const B& b) {
  multiply<true>(result, a, b);
}

// result += transpose(the first kDepth rows of a) x transpose(the first kDepth columns of b)
template <int kDepth, typename A, typename B>
DEVICE void multiply_transposes_add(float (&result)[B::kRows / 2], const A& a, const B& b) {
  const u32 left = a.described(), right = b.described();
#pragma unroll
  for (int step = 0; step < ceil_div(kDepth, 16); ++step)
    wgmma<1, 1, 0>(result, descriptor(left, A::rows_at(step)), descriptor(right, B::columns_at(step)));
}

// result = transpose(a slab of a) x (the first columns of a slab of b)
template <int N, typename A, typename B>
DEVICE void multiply_transpose(float (&result)[N], const A& a, int a_slab, const B& b, int b_slab) {
  static_assert(A::kRows == B::kRows);
  const u32 left = a.described(0, a_slab), right = b.described(0, b_slab);
  wgmma<0, 1, 1>(result, descriptor(left, 0), descriptor(right, 0));
#pragma unroll
  for (int step = 1; step < B::kRows / 16; ++step)
    wgmma<1, 1, 1>(result, descriptor(left, A::rows_at(step)), descriptor(right, B::rows_at(step)));
}

// The 64 rows that a warpgroup multiplies by one tile after another. Registers save shared memory's bandwidth,
// and hold the first kHeldColumns.
template <typename T, bool kInRegisters, int kHeldColumns = T::kColumns>
struct Stationary {
  const T& tile;
  int first_row;
  u32 pairs[kInRegisters ? kHeldColumns / 4 : 1];

  DEVICE Stationary(const T& tile, int first_row) : tile(tile), first_row(first_row) {
    if constexpr (kInRegisters) {
      tile.read_all(pairs, first_row);
      pin(pairs);
    }
  }

  // Call this in each round of a loop, once its product is done. ptxas 13.0 may take a product's loop-invariant
  // register operand for dead and overwrite it; one that seems to change is safe. `zero` is known only at run time.
  DEVICE void keep_alive(u32 zero) {
    if constexpr (kInRegisters) {
      pin(pairs);
#pragma unroll
      for (u32& pair : pairs) asm volatile("add.u32 %0, %0, %1;" : "+r"(pair) : "r"(zero));
    }
  }

  template <bool kAdd = false, typename B>
  DEVICE void times_transpose(float (&result)[B::kRows / 2], const B& b) const {
    if constexpr (kInRegisters) {
      const u32 left = tile.described(first_row), right = b.described();
      multiply_by_transpose<kAdd>(result, pairs, b);
#pragma unroll
      for (int step = kHeldColumns / 16; step < T::kColumns / 16; ++step)
        wgmma<1, 0, 0>(result, descriptor(left, T::columns_at(step)), descriptor(right, B::columns_at(step)));
    } else {
      multiply_by_transpose<kAdd>(result, tile, first_row, b);
    }
  }
};

// An array of tiles that may be empty, and is then never touched. NVRTC 13.0 gets [[no_unique_address]] wrong here.
template <typename T, int kCount>
struct Tiles {
  T tiles[kCount];
  DEVICE T& operator[](u32 index) { return tiles[index]; }
};

template <typename T>
struct Tiles<T, 0> {
  DEVICE T& operator[](u32) { return *reinterpret_cast<T*>(this); }
};

}  // namespace jaxflash::cuda
