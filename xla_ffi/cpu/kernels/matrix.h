// Working matrices of float32, and their register-blocked product.
#pragma once

#include "cpu/kernels/prefetch.h"

namespace jaxflash::cpu {
namespace {

// Rows that are padded to whole vectors.
struct View {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  View From(int64_t row) const { return {(*this)[row], stride}; }
  void Clear(int64_t rows) const { std::memset(data, 0, rows * stride * sizeof(float)); }
};

// Owns uninitialised rows.
class Matrix : public View {
 public:
  Matrix(int64_t rows, int64_t columns) : View{nullptr, RoundUp(columns, kLanes)} {
    // A strip of columns would otherwise crowd into a few of the cache's sets.
    if (stride % 128 == 0) stride += kCacheLine / sizeof(float);
    data = static_cast<float*>(::operator new(rows * stride * sizeof(float), std::align_val_t(kCacheLine)));
  }
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;
  ~Matrix() { ::operator delete(data, std::align_val_t(kCacheLine)); }
};

// The left operand of a product is read one element at a time, so it can be transposed for nothing.
struct Strided {
  const float* data;
  int64_t row_stride, column_stride;

  Strided(View view) : data(view.data), row_stride(view.stride), column_stride(1) {}
};

inline Strided Transposed(Strided matrix) {
  std::swap(matrix.row_stride, matrix.column_stride);
  return matrix;
}

// Hides where a pointer came from. The compiler would otherwise work out an address for every register in advance, and
// have to keep them on the stack.
template <typename T>
JAXFLASH_INLINE T* Opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

enum class Update { kSet, kAdd };

struct Product {
  View result;   // [rows, columns]
  Strided left;  // [rows, depth]
  View right;    // [depth, columns]
  int64_t rows, columns, depth;
  Update update;
};

// Sums start from zero and join the result at the end, which keeps the rounding error of long sums small.
template <int kRows, int kVectors>
JAXFLASH_INLINE void MultiplyInRegisters(const Product& product, int64_t first_row) {
  const int64_t row_stride = product.left.row_stride;
  const float* left = product.left.data + first_row * row_stride;
  const float* right = product.right.data;
  Floats sums[kRows][kVectors] = {};
  if (product.depth < 1) __builtin_unreachable();
#pragma GCC unroll kProductUnrolling
  for (int64_t steps = product.depth; steps; --steps) {
    Floats right_row[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) right_row[v] = Load(right + v * kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = Splat(left[row * row_stride]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[row][v] += factor * right_row[v];
    }
    left += product.left.column_stride;
    right += product.right.stride;
  }

  const auto [results, stride] = product.result.From(first_row);
  if (product.update == Update::kAdd) {
    const float* result = results;
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row, result = Opaque(result + stride)) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[row][v] += Load(result + v * kLanes);
    }
  }
  float* result = results;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row, result = Opaque(result + stride)) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) Store(result + v * kLanes, sums[row][v]);
  }
}

// Multiplies a strip of `vectors` vectors, from `first_row` down. The rows left over go to a smaller instance.
template <int kRows = kProductRows, int kVectors = kProductVectors>
__attribute__((noinline)) void MultiplyStrip(const Product& product, int64_t vectors, int64_t first_row,
                                             Prefetcher& prefetcher) {
  if constexpr (kVectors > 1 && kRows == kProductRows) {
    if (vectors < kVectors) return MultiplyStrip<kRows, kVectors - 1>(product, vectors, first_row, prefetcher);
  }
  for (; first_row + kRows <= product.rows; first_row += kRows) {
    prefetcher.Advance(kRows * kVectors * product.depth);
    MultiplyInRegisters<kRows, kVectors>(product, first_row);
  }
  if constexpr (kRows > 1) {
    if (first_row < product.rows) MultiplyStrip<kRows - 1, kVectors>(product, vectors, first_row, prefetcher);
  }
}

// Works through the right operand in panels, which stay in the first-level cache and keep each running sum short.
inline void Multiply(const Product& product, Prefetcher& prefetcher) {
  constexpr int64_t kPanelDepth = 96;
  const int64_t vectors = CeilDiv(product.columns, kLanes);
  const int64_t width = CeilDiv(vectors, CeilDiv(vectors, kProductVectors));
  const int64_t depth = CeilDiv(product.depth, CeilDiv(product.depth, kPanelDepth));
  for (int64_t step = 0; step < product.depth; step += depth) {
    for (int64_t vector = 0; vector < vectors; vector += width) {
      Product panel = product;
      panel.result.data += vector * kLanes;
      panel.left.data += step * product.left.column_stride;
      panel.right.data = product.right[step] + vector * kLanes;
      panel.depth = std::min(depth, product.depth - step);
      if (step) panel.update = Update::kAdd;
      MultiplyStrip(panel, std::min(width, vectors - vector), 0, prefetcher);
    }
  }
}

// The dot products of one row with each of kLanes others.
JAXFLASH_INLINE Floats DotWithEach(const float* row, View others, int64_t size) {
  Floats sums[kLanes] = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats part = Load(row + i);
    const float* other = others.data + i;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane, other = Opaque(other + others.stride)) sums[lane] += part * Load(other);
  }
  return SumOfEach(sums);
}

}  // namespace
}  // namespace jaxflash::cpu
