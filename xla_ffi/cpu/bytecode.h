// `score_mod` and `mask_mod` as lists of instructions. jaxflash/backends/cpu/bytecode.py is the other end, and
// jaxflash/core/expressions/format.py says what each operation means.
#pragma once

#include <cstdint>
#include <span>

namespace jaxflash::cpu {

// Where an operation has a second form with the prefix int_, that one is for ints and bools.
// clang-format off
#define JAXFLASH_OPCODES(X)                                                                                            \
  X(constant) X(score) X(row) X(column) X(last_row) X(last_column) X(lookup) X(select)                                 \
  X(add) X(sub) X(mul) X(min) X(max) X(lt) X(le) X(eq) X(abs)                                                          \
  X(int_add) X(int_sub) X(int_mul) X(int_min) X(int_max) X(int_lt) X(int_le) X(int_eq) X(int_abs)                      \
  X(div) X(pow) X(atan2) X(floor) X(round) X(sqrt) X(exp) X(expm1) X(log) X(log1p) X(tanh) X(erf) X(sin) X(cos)        \
  X(stop_gradient) X(to_int) X(to_float) X(floor_div) X(mod) X(shift_left) X(shift_right)                              \
  X(int_and) X(int_or) X(int_xor) X(int_not)
// clang-format on

enum class Opcode : int32_t {
#define JAXFLASH_ENUMERATOR(name) name,
  JAXFLASH_OPCODES(JAXFLASH_ENUMERATOR)
#undef JAXFLASH_ENUMERATOR
};

struct Instruction {
  Opcode opcode;
  int32_t by_row, by_column;  // whether its result varies that way; if not, it is computed once
  int32_t target;             // a register
  int32_t operands[3];        // the places of earlier instructions
  int32_t value;              // a constant's bits, or the number of a lookup's array
};

struct Bytecode {
  Bytecode() = default;
  explicit Bytecode(std::span<const int32_t> words) {
    if (words.empty()) return;
    results = words.subspan(1, words[0]);
    words = words.subspan(1 + words[0]);
    instructions = {reinterpret_cast<const Instruction*>(words.data()), words.size_bytes() / sizeof(Instruction)};
  }

  explicit operator bool() const { return !results.empty(); }

  std::span<const int32_t> results;  // places of instructions
  std::span<const Instruction> instructions;
};

// The two functions of a call. Either may be absent.
struct ModCode {
  // In the backward pass, the new score is followed by its derivative by the old one, and then by an index and a
  // derivative for each of `differentiated_arrays`.
  Bytecode score_mod;
  std::span<const int32_t> differentiated_arrays;
  Bytecode mask_mod, mask_bounds;
};

}  // namespace jaxflash::cpu
