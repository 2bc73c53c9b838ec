// What the stand-in's operators share: tensors as numbers, layouts, sparse modes, and a row's softmax.
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "stand_in.h"

using Numbers = std::vector<float>;

inline constexpr int64_t kUnlimited = 2147483647, kCompressedSide = 2048;
inline constexpr float kHiddenScore = -FLT_MAX;

inline bool OneOf(int64_t value, std::initializer_list<int64_t> allowed) {
  return std::find(allowed.begin(), allowed.end(), value) != allowed.end();
}

inline bool IsChip(const char* prefix) { return Chip().starts_with(prefix); }

inline bool IsA2OrA3() { return IsChip("Ascend910B") || IsChip("Ascend910_93"); }

inline aclTensor Required(const aclTensor* tensor) {
  if (!tensor) throw Refusal{kNullPointer, "a required tensor is null"};
  return Resolve(tensor);
}

inline float FromFloat16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                    : std::ldexp(fraction + (exponent ? 1024.f : 0.f), std::max(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}

inline uint16_t ToFloat16(float value) {
  const float size = std::fabs(value);
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(std::min(size, 65504.f));
  const int bits = std::isnan(size) ? 0x7e00
                   : size >= 65520  ? 0x7c00
                                    : ((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent));
  return bits | std::signbit(value) << 15;
}

inline uint16_t ToBf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float ToInt8(float value) { return std::clamp(std::nearbyint(value), -128.f, 127.f); }

// Empty for an absent tensor. A uint64 factor holds a float32 in its low half.
inline Numbers Read(const aclTensor& tensor) {
  if (!tensor.address) return {};
  Numbers numbers(tensor.size());
  const char* data = Storage(tensor);
  const auto* halves = reinterpret_cast<const uint16_t*>(data);
  for (size_t index = 0; index < numbers.size(); ++index) {
    if (tensor.dtype == kFloat16) numbers[index] = FromFloat16(halves[index]);
    if (tensor.dtype == kBf16) numbers[index] = std::bit_cast<float>(uint32_t{halves[index]} << 16);
    if (tensor.dtype == kInt8) numbers[index] = static_cast<int8_t>(data[index]);
    if (tensor.dtype == kFloat) std::memcpy(&numbers[index], data + 4 * index, 4);
    if (tensor.dtype == kUint64) std::memcpy(&numbers[index], data + 8 * index, 4);
  }
  return numbers;
}

inline void Write(const aclTensor& tensor, const Numbers& numbers) {
  char* data = Storage(tensor);
  auto* halves = reinterpret_cast<uint16_t*>(data);
  for (size_t index = 0; index < numbers.size(); ++index) {
    if (tensor.dtype == kFloat16) halves[index] = ToFloat16(numbers[index]);
    if (tensor.dtype == kBf16) halves[index] = ToBf16(numbers[index]);
    if (tensor.dtype == kInt8)
      data[index] = std::isnan(numbers[index]) ? -1 : static_cast<int8_t>(ToInt8(numbers[index]));
    if (tensor.dtype == kFloat) std::memcpy(data + 4 * index, &numbers[index], 4);
  }
}

// The axes of a query, key, value or output.
struct Axes {
  int64_t batch, tokens, heads, size;
  bool heads_first = false;

  Axes(const aclTensor& tensor, const std::string& layout, int64_t head_count) {
    const Shape& shape = tensor.shape;
    REQUIRE(shape.size() == layout.size() && head_count > 0);
    heads_first = layout == "BNSD";
    batch = layout == "TND" ? 1 : shape[0];
    tokens = shape[layout == "TND" ? 0 : heads_first ? 2 : 1];
    heads = layout == "BSH" ? head_count : shape[layout == "BSND" ? 2 : 1];
    size = layout == "BSH" ? shape[2] / heads : shape.back();
    REQUIRE(heads == head_count && batch * tokens * heads * size == tensor.size());
  }

  int64_t At(int64_t entry, int64_t token, int64_t head) const {
    return size * (heads_first ? (entry * heads + head) * tokens + token : (entry * tokens + token) * heads + head);
  }
};

struct Sequence {
  int64_t entry, first_query, queries, first_key, keys;
};

// Those of layout TND, from running totals.
inline std::vector<Sequence> PackedSequences(const Shape& query_ends, const Shape& key_ends, int64_t queries,
                                             int64_t keys) {
  REQUIRE(!query_ends.empty() && query_ends.size() == key_ends.size());
  REQUIRE(query_ends.back() <= queries && key_ends.back() <= keys);
  std::vector<Sequence> sequences;
  for (size_t index = 0; index < query_ends.size(); ++index) {
    const int64_t first_query = index ? query_ends[index - 1] : 0, first_key = index ? key_ends[index - 1] : 0;
    REQUIRE(query_ends[index] >= first_query && key_ends[index] >= first_key);
    sequences.push_back({0, first_query, query_ends[index] - first_query, first_key, key_ends[index] - first_key});
  }
  return sequences;
}

// Where a row starts in a mask or a position encoding of 2 to 4 axes, whose leading axes may broadcast.
inline int64_t RowStart(const Shape& shape, int64_t entry, int64_t head, int64_t row) {
  const size_t rank = shape.size();
  const int64_t batch = rank > 2 ? shape[0] : 1, heads = rank > 3 ? shape[1] : 1, rows = shape[rank - 2];
  return ((entry % batch * heads + head % heads) * rows + row % rows) * shape.back();
}

struct Sparsity {
  aclTensor mask;
  int64_t mode, pre_tokens, next_tokens;

  bool is_compressed() const { return mode >= 2; }

  void Check() const {
    REQUIRE(0 <= mode && mode <= 4 && (mode == 0 || mask.address));
    if (mask.address && (mode == 0 || mode == 4)) REQUIRE(pre_tokens + next_tokens >= 0);
    if (is_compressed()) {
      REQUIRE(mask.shape.size() >= 2 && mask.size() == kCompressedSide * kCompressedSide);
      REQUIRE(mask.shape.back() == kCompressedSide && mask.shape.end()[-2] == kCompressedSide);
    }
  }

  // The mask's bytes, once the work runs.
  const char* Load() const {
    if (!mask.address) return nullptr;
    const char* hidden = Storage(mask);
    static const std::string kStep = std::string(kCompressedSide, 0) + std::string(kCompressedSide, 1);
    for (int64_t row = 0; is_compressed() && row < kCompressedSide; ++row)
      REQUIRE(!std::memcmp(hidden + row * kCompressedSide, &kStep[kCompressedSide - 1 - row], kCompressedSide));
    return hidden;
  }

  // `surplus` is the sequence's keys less its queries.
  bool Hides(const char* hidden_row, int64_t i, int64_t j, int64_t surplus) const {
    if (!mask.address) return false;
    const int64_t ahead = j - i - (mode >= 3 ? surplus : 0);
    const bool outside = ahead < -pre_tokens || ahead > next_tokens;
    return mode == 0 ? hidden_row[j] || outside : mode == 1 ? hidden_row[j] : mode == 4 ? outside : ahead > 0;
  }

  std::string Describe() const {
    const std::string kind = !mask.address ? "none" : is_compressed() ? "compressed" : "dense";
    return "\"mask\": \"" + kind + "\", \"sparse_mode\": " + std::to_string(mode);
  }
};

inline double Dot(const float* left, const float* right, int64_t size) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t index = 0; index < size; ++index) sum += double{left[index]} * right[index];
  return sum;
}

inline void Accumulate(double* sums, double weight, const float* terms, int64_t size) {
#pragma omp simd
  for (int64_t index = 0; index < size; ++index) sums[index] += weight * terms[index];
}

// Only where this holds may terms of zero weight be skipped: elsewhere they spread NaN, as they would on an NPU.
inline bool AllFinite(const Numbers& numbers) {
  return std::ranges::all_of(numbers, [](float number) { return std::isfinite(number); });
}

// Spares the tests the slow path of an underflow.
inline double Exp(double power) { return power < -700 ? 0 : std::exp(power); }

struct Softmax {
  float max = kHiddenScore;
  double sum = 0;

  // Hidden scores are merely very low, so a row of nothing else weighs every key alike.
  explicit Softmax(const Numbers& scores) {
    for (const float score : scores) max = std::max(max, score);
    for (const float score : scores) sum += score == -INFINITY ? NAN : Exp(double{score} - max);
  }

  void Join(float sink) {
    const float joined = std::max(max, sink);
    sum = sum * Exp(double{max} - joined) + Exp(double{sink} - joined);
    max = joined;
  }

  bool is_empty() const { return max == kHiddenScore; }
  double operator()(float score) const { return Exp(double{score} - max) / sum; }
};
