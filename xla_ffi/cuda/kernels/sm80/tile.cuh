// Matrices in shared memory: how they lie there, how they are fetched, and how a warp reads operands from them.
#pragma once

#include "common/fragment.cuh"
#include "common/params.h"
#include "ptx/async_copy.cuh"
#include "sm80/product.cuh"

namespace jaxflash::cuda::sm80 {

inline constexpr int kThreads = 32 * kWarps;

DEVICE u32 thread_index() { return threadIdx.x % kThreads; }
DEVICE u32 warp_index() { return thread_index() / 32; }

// Which row of an array goes into a row of a tile. One that is not present is not read, and becomes zeros.
struct Source {
  u32 row;
  bool present;
};

// Two numbers of an 8-bit cache, which a tile holds as one element with one part.
struct BytePair {
  u8 bytes[2];
};

// Each part is a plane of its own, made of slabs of up to 64 columns. The 16-byte chunks of a slab's row are permuted
// by the row's number, so that any eight rows of one column lie in different banks.
template <int kRows, int kColumns, typename Stored = Element>
struct Tile {
  static_assert(kRows % 16 == 0 && kColumns % 16 == 0);
  static constexpr int kSlabChunks = kColumns % 64 == 0 ? 8 : kColumns % 32 == 0 ? 4 : 2;
  static constexpr int kPlanes = kSame<Stored, BytePair> ? 1 : kParts;
  static constexpr int kRowBytes = 16 * kSlabChunks, kPartBytes = 2 * kRows * kColumns, kBytes = kPlanes * kPartBytes;

  u32 base;

  DEVICE u32 end() const { return base + kBytes; }

  DEVICE static constexpr u32 offset(u32 row, u32 chunk) {
    return (chunk / kSlabChunks * kRows + row) * kRowBytes + (chunk ^ row / (8 / kSlabChunks)) % kSlabChunks * 16;
  }

  // The offset `rows` down and `chunks` across from another, provided that neither sum carries within eight rows or a
  // slab. All but one exclusive or then folds into the instruction's constant.
  DEVICE static u32 moved(u32 from, int rows, int chunks) {
    const u32 step = offset(rows, chunks);
    return (from ^ step % kRowBytes) + step / kRowBytes * kRowBytes;
  }

  // Starts copying rows of kSize elements, `stride` elements apart, where locate(row) gives a Source. Whole warps call
  // `locate` together, on rows in one aligned group of 16. The whole block calls this.
  template <int kSize, typename Locate>
  DEVICE void fetch(const void* array, u32 stride, Locate locate) const {
    for_own_rows([&](u32 row, u32 chunk, u32 address) {
      const Source source = locate(row);
      const char* from = reinterpret_cast<const char*>(static_cast<const Stored*>(array) + 8 * chunk) +
                         u64(source.row) * u32(stride * sizeof(Stored));
#pragma unroll
      for (int first = 0; first < kColumns / 8; first += kSlabChunks) {
        const bool present = source.present && (8 * (first + kSlabChunks) <= kSize || 8 * (first + chunk) < kSize);
        const char* piece = from + 8 * first * sizeof(Stored);
        if constexpr (kSame<Stored, BytePair> && (kHeadSize | kValueSize) % 16 != 0) {
          copy_half_async(address + offset(0, first), piece, present);
          copy_half_async(address + offset(0, first) + 8, piece + 8, present && 8 * (first + chunk) + 4 < kSize);
        } else if constexpr (kPlanes == 1) {
          copy_async<Caching::kL2>(address + offset(0, first), piece, present);
        } else {
          copy_async<Caching::kL1>(address + offset(0, first), piece, present);
          copy_async<Caching::kL1>(address + offset(0, first) + kPartBytes, piece + 16, present);
        }
      }
    });
  }

  // Comes between the wait for the copies and the barrier. Each thread splits the float32 numbers that it fetched, in
  // place: eight of them landed where their first two parts belong.
  DEVICE void settle() const {
    if constexpr (kPlanes > 1) {
      for_own_rows([&](u32, u32, u32 in_first_slab) {
#pragma unroll
        for (int first = 0; first < kColumns / 8; first += kSlabChunks) {
          const u32 address = in_first_slab + offset(0, first);
          u32 bits[8];
          read_vector(bits, address);
          read_vector(bits + 4, address + kPartBytes);
          Operand split;
#pragma unroll
          for (int i = 0; i < 8; i += 2) split.set(i, __uint_as_float(bits[i]), __uint_as_float(bits[i + 1]));
#pragma unroll
          for (int part = 0; part < kParts; ++part) write_vector(address + part * kPartBytes, split.parts[part]);
        }
      });
    }
  }

 private:
  // Calls visit(row, chunk, address) for this thread's chunks of the first slab.
  template <typename Visit>
  DEVICE void for_own_rows(Visit visit) const {
    constexpr int kRowsOfThreads = kThreads / kSlabChunks;
    constexpr int kRowsAtOnce = kRowsOfThreads < 8 ? kRowsOfThreads : kRowsOfThreads / 8 * 8;  // for `moved`
    const u32 thread = anew(threadIdx.x) % kThreads, row = thread / kSlabChunks, chunk = thread % kSlabChunks,
              own = offset(row, chunk);
    if (kRowsAtOnce < kRowsOfThreads && row >= kRowsAtOnce) return;
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsAtOnce) {
      if (down + kRowsAtOnce <= kRows || down + row < kRows) visit(down + row, chunk, base + moved(own, down, 0));
    }
  }
};

// A warp's part of a tile, from a row and a column that is a multiple of kWidth. Indices count in sixteens.
template <typename Whole, int kWidth = 64>
struct View {
  Whole tile;
  u32 row = 0, column = 0, lane = lane_index();

  // Moved across by so many steps. A step that ends within a slab needs the slower way to find addresses.
  template <int kStep>
  DEVICE View<Whole, kStep % 64 ? 48 : 64> shifted(int steps) const {
    return {tile, row, column + steps * kStep, lane};
  }

  // As the left factor [m, k] or the right factor [k, n] of a product, or as their transposes.
  DEVICE auto left() const {
    return [*this](int m, int k) { return load<true, false>(m, k); };
  }
  DEVICE auto left_transposed() const {
    return [*this](int m, int k) { return load<false, true>(k, m); };
  }
  DEVICE auto right() const {
    return [*this](int k, int n) { return load<true, true>(k, n); };
  }
  DEVICE auto right_transposed() const {
    return [*this](int k, int n) { return load<false, false>(n, k); };
  }

  // As `left`, but of every sixteen columns a thread gets four neighbours: see sm80/widening.cuh.
  DEVICE auto left_in_fours() const {
    return [*this](int m, int k) {
      Operand operand;
#pragma unroll
      for (int i = 0; i < 2 * kParts; ++i) {
        const u32 chunk = address(lane / 4, lane / 2 % 2, 16 * m + i % 2 * 8, 2 * k);
        const float2 four = load_pair(chunk + lane % 2 * 8 + i / 2 * Whole::kPartBytes);
        operand.parts[i / 2][i % 2] = __float_as_uint(four.x);
        operand.parts[i / 2][i % 2 + 2] = __float_as_uint(four.y);
      }
      return operand;
    };
  }

  // This lane's address for reading one chunk of sixteen rows as two matrices.
  DEVICE u32 rows_of_chunk(int down, int chunk) const { return address(lane % 16, 0, 16 * down, chunk); }

  DEVICE void store(int down, int across, const Operand& operand) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const u32 plane = part * Whole::kPartBytes;
      if constexpr (kSinceHopper) {
        store_matrices(address(lane % 16, lane / 16, 16 * down, 2 * across) + plane, operand.parts[part]);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 chunk = address(lane / 4, 0, 16 * down + i % 2 * 8, 2 * across + i / 2);
          write_word(chunk + lane % 4 * 4 + plane, operand.parts[part][i]);
        }
      }
    }
  }

 private:
  DEVICE u32 address(u32 lane_row, u32 lane_chunk, int rows, int chunks) const {
    constexpr int kSlab = 8 * Whole::kSlabChunks;
    const u32 own_row = row + lane_row, own_chunk = column / 8 + lane_chunk;
    if constexpr (kWidth % kSlab == 0 || kSlab % kWidth == 0) {
      return tile.base + Whole::moved(Whole::offset(own_row, own_chunk), rows, chunks);
    } else {
      return tile.base + Whole::moved(Whole::offset(own_row, own_chunk + chunks), rows, 0);
    }
  }

  // The four 8 x 8 quarters come down the tile first, or across it first.
  template <bool kDownFirst, bool kTransposed>
  DEVICE Operand load(int down, int across) const {
    const u32 first = kDownFirst ? address(lane % 16, lane / 16, 16 * down, 2 * across)
                                 : address(lane % 8 + lane / 16 * 8, lane / 8 % 2, 16 * down, 2 * across);
    Operand operand;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if constexpr (kTransposed) {
        load_matrices_transposed(operand.parts[part], first + part * Whole::kPartBytes);
      } else {
        load_matrices(operand.parts[part], first + part * Whole::kPartBytes);
      }
    }
    return operand;
  }
};

DEVICE bool covers(Span span, u32 token) { return token - span.begin < u32(span.end - span.begin); }

// Fetches consecutive tokens of one head from an array [batch, tokens, heads, kSize]. Those outside `wanted` are zeros.
template <int kSize, typename Whole>
DEVICE void fetch_tokens(const Whole& tile, const void* array, int batch, int tokens, int heads, int head, int first,
                         Span wanted) {
  const Element* start = static_cast<const Element*>(array) + (i64(batch) * tokens * heads + head) * kSize;
  tile.template fetch<kSize>(start, heads * kSize,
                             [&](u32 row) { return Source{first + row, covers(wanted, first + row)}; });
}

}  // namespace jaxflash::cuda::sm80
