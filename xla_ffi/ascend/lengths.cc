#include "lengths.h"

namespace jaxflash::ascend {
namespace {

void Require(bool holds, const std::string& constraint) {
  if (!holds) throw std::invalid_argument("prompt_flash_attention: " + constraint);
}

// The length of each sequence, from running totals.
Integers PackedLengths(const std::string& name, const Integers& totals, int64_t tokens) {
  Integers lengths;
  int64_t previous = 0;
  for (const int64_t total : totals) {
    Require(total >= previous, name + " holds running totals in layout TND, which cannot be negative or fall, but " +
                                   std::to_string(total) + " follows " + std::to_string(previous));
    lengths.push_back(total - previous);
    previous = total;
  }
  Require(previous == tokens, name + " must end at the number of tokens in layout TND, which is " +
                                  std::to_string(tokens) + ", not " + std::to_string(previous));
  return lengths;
}

Integers PaddedLengths(const std::string& name, const Integers& given, int64_t batch, int64_t tokens) {
  Integers lengths;
  for (int64_t entry = 0; entry < batch; ++entry) {
    const int64_t length = given.empty() ? tokens : given.at(given.size() == 1 ? 0 : entry);
    Require(0 <= length && length <= tokens,
            name + " must lie between 0 and " + std::to_string(tokens) + ", got " + std::to_string(length));
    lengths.push_back(length);
  }
  return lengths;
}

// Whether some rows take no part in the computation, so that they would miss the output's offset.
bool SkipsRows(const OperatorCall& call, int64_t queries, int64_t keys) {
  switch (call.sparse_mode) {
    case 0:
      return call.dtypes[prompt::kMask] != kAbsent && (queries - keys > call.pre_tokens || call.next_tokens < 0);
    case 3:
      return keys < queries;
    case 4:
      return call.pre_tokens < 0 || call.next_tokens < queries - keys;
    default:
      return false;
  }
}

}  // namespace

void CheckLengths(const OperatorCall& call, const Integers& query_shape, const Integers& key_shape) {
  const bool packed = call.layout == "TND";
  const auto lengths = [&](const std::string& name, const Integers& given, const Integers& shape) {
    if (packed) return PackedLengths(name, given, shape.at(0));
    return PaddedLengths(name, given, shape.at(0), shape.at(call.layout.starts_with("BNSD") ? 2 : 1));
  };
  const Integers queries = lengths("actual_seq_lengths", call.query_lengths, query_shape);
  const Integers keys = lengths("actual_seq_lengths_kv", call.key_lengths, key_shape);
  for (size_t entry = 0; entry < queries.size(); ++entry) {
    const auto sequence = [&] {
      return "sequence " + std::to_string(entry) + " has " + std::to_string(queries[entry]) + " queries and " +
             std::to_string(keys.at(entry)) + " keys";
    };
    if (packed && call.sparse_mode == 3 && queries[entry] >= keys.at(entry))
      Require(false, "layout TND with sparse_mode 3 needs fewer queries than keys in each sequence, but " + sequence());
    if (call.dtypes[prompt::kQuantOffset2] != kAbsent && SkipsRows(call, queries[entry], keys.at(entry)))
      Require(false,
              "quant_offset2 cannot be used where sparse_mode, pre_tokens and next_tokens leave rows without a "
              "key (quantise the output afterwards instead): " +
                  sequence());
  }
}

}  // namespace jaxflash::ascend
