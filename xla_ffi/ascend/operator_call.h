// One call of an aclnn operator. jaxflash/backends/ascend/operators.py is the other end.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace jaxflash::ascend {

using Integers = std::vector<int64_t>;

// Raised whenever the attributes or the slots change, so that a stale exported program is refused.
inline constexpr int64_t kAbi = 2;

// The slots of each operator's arrays: arguments, then results.
// clang-format off
namespace prompt {
enum Slot {
  kQuery, kKey, kValue, kPse, kMask, kQueryLengths, kKeyLengths, kDeqScale1, kQuantScale1, kDeqScale2, kQuantScale2,
  kQuantOffset2, kOut
};
}
namespace paged {
enum Slot { kQuery, kKey, kValue, kMask, kQueryLengths, kKeyLengths, kPageTable, kOut, kLse };
}
namespace score {  // The forward operators have none after kRowSum.
enum Slot {
  kQuery, kKey, kValue, kPse, kDropMask, kMask, kSinks, kQueryEnds, kKeyEnds, kOut, kRowMax, kRowSum, kDOut, kDQuery,
  kDKey, kDValue
};
}
// clang-format on

inline constexpr int64_t kAbsent = -1;

struct OperatorCall {
  std::string name, layout;
  double scale, keep_probability;
  int64_t heads, kv_heads, pre_tokens, next_tokens, sparse_mode, inner_precise, pse_type;
  int64_t alibi_offset;  // the position of the first query among the keys
  int64_t reproducible;
  Integers dtypes;                      // of each slot: an acl::DataType, or kAbsent
  Integers query_lengths, key_lengths;  // those known when tracing; empty otherwise
};

// Fills a call from its attributes, through `read(name, field)`.
template <typename Read>
OperatorCall ReadCall(Read&& read) {
  int64_t abi = 0;
  read("abi", abi);
  if (abi != kAbi) throw std::invalid_argument("this program was compiled by another release");
  OperatorCall call{};
  read("name", call.name);
  read("layout", call.layout);
  read("scale", call.scale);
  read("keep_probability", call.keep_probability);
  read("heads", call.heads);
  read("kv_heads", call.kv_heads);
  read("pre_tokens", call.pre_tokens);
  read("next_tokens", call.next_tokens);
  read("sparse_mode", call.sparse_mode);
  read("inner_precise", call.inner_precise);
  read("pse_type", call.pse_type);
  read("alibi_offset", call.alibi_offset);
  read("reproducible", call.reproducible);
  read("dtypes", call.dtypes);
  read("query_lengths", call.query_lengths);
  read("key_lengths", call.key_lengths);
  return call;
}

}  // namespace jaxflash::ascend
