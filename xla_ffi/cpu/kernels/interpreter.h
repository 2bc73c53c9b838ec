// Runs bytecode on a stripe of rows and a tile's columns, one instruction at a time over all of them.
#pragma once

#include "cpu/kernels/chunks.h"
#include "cpu/kernels/functions.h"

namespace jaxflash::cpu {
namespace {

// Enough rows to make the dispatch of an instruction cheap, and few enough for the registers to stay in the cache.
constexpr int kStripeRows = 16;

// The pairs to run on. For a mask's bounds, each pair stands for a range of rows and one of columns.
struct Stripe {
  int64_t batch;
  int count = 0;
  int32_t heads[kStripeRows], rows[kStripeRows], last_rows[kStripeRows];
  int32_t first_column, columns_per_lane = 1;
  View scores{};
};

// An instruction's results. Its steps are zero where it does not vary.
struct Register {
  float* data;
  int row_step, lane_step;

  template <typename Vector = Floats>
  JAXFLASH_INLINE Vector At(int row, int lane) const {
    return Load<Vector>(data + row * row_step + lane * lane_step);
  }
};

JAXFLASH_INLINE Ints Clamp(Ints index, int32_t last) {
  index = index < 0 ? Ints{} : index;
  return index > last ? Ints{} + last : index;
}

JAXFLASH_INLINE bool AreConsecutive(Ints index) {
  return !AnyAbove(index != LaneNumbers() + index[0] ? Splat(1) : Floats{}, 0);
}

class Interpreter {
 public:
  Interpreter(const Problem& p, const Bytecode& code)
      : p_(p), code_(code), memory_(Registers(code) * kStripeRows, kTileKeys) {
    for (const Instruction& one : code.instructions)
      registers_.push_back({memory_[one.target * kStripeRows], one.by_row * int(memory_.stride), one.by_column});
  }

  explicit operator bool() const { return bool(code_); }

  void Run(const Stripe& stripe) {
    for (size_t place = 0; place < registers_.size(); ++place)
      Execute(code_.instructions[place], registers_[place], stripe);
  }

  Register Result(int number) const { return registers_[code_.results[number]]; }

 private:
  static int64_t Registers(const Bytecode& code) {
    int64_t count = 0;
    for (const Instruction& one : code.instructions) count = std::max<int64_t>(count, one.target + 1);
    return count;
  }

  // Sets each vector of `target` to `value(row, lane)`.
  template <typename Value>
  static JAXFLASH_INLINE void Fill(const Register target, int count, Value value) {
    const int rows = target.row_step ? count : 1, lanes = target.lane_step ? kTileKeys : kLanes;
    for (int row = 0; row < rows; ++row)
      for (int lane = 0; lane < lanes; lane += kLanes)
        Store(target.data + row * target.row_step + lane, Floats(value(row, lane)));
  }

  void Look(const Instruction& one, const Register target, const Stripe& stripe) const {
    const Broadcast& layout = p_.captured_layout[one.value];
    // Ints pass through as the bits of floats.
    const float* entry = static_cast<const float*>(p_.captured[one.value]) + layout.BatchOffset(stripe.batch);
    const Register indices = registers_[one.operands[0]];
    const int64_t head_stride = layout.head_stride;
    const int32_t last = layout.columns - 1;
    Fill(target, stripe.count, [&](int row, int lane) {
      const float* table = entry + stripe.heads[row] * head_stride;
      const Ints index = Clamp(indices.At<Ints>(row, lane), last);
      return AreConsecutive(index) ? Load(table + index[0]) : Gather(table, index);
    });
  }

  void Execute(const Instruction& one, const Register target, const Stripe& stripe) const {
    const Register first = registers_[one.operands[0]], second = registers_[one.operands[1]],
                   third = registers_[one.operands[2]];
    const int32_t value = one.value;
    const auto columns = [&](int lane) {
      return (LaneNumbers() + lane) * stripe.columns_per_lane + stripe.first_column;
    };

// The operands are `a` and `b`, as vectors of this type.
#define JAXFLASH_CASE(opcode, Vector, ...)                                                             \
  case Opcode::opcode:                                                                                 \
    return Fill(target, stripe.count, [&](int row, int lane) {                                         \
      [[maybe_unused]] const Vector a = first.At<Vector>(row, lane), b = second.At<Vector>(row, lane); \
      return __VA_ARGS__;                                                                              \
    })
    switch (one.opcode) {
      case Opcode::lookup:
        return Look(one, target, stripe);
        JAXFLASH_CASE(constant, Ints, Ints{} + value);
        JAXFLASH_CASE(score, Floats, Load(stripe.scores[row] + lane));
        JAXFLASH_CASE(row, Ints, Ints{} + stripe.rows[row]);
        JAXFLASH_CASE(last_row, Ints, Ints{} + stripe.last_rows[row]);
        JAXFLASH_CASE(column, Ints, columns(lane));
        JAXFLASH_CASE(last_column, Ints, Clamp(columns(lane + 1) - 1, p_.keys - 1));
        JAXFLASH_CASE(select, Ints, (a & b) | (~a & third.At<Ints>(row, lane)));
        JAXFLASH_CASE(add, Floats, a + b);
        JAXFLASH_CASE(sub, Floats, a - b);
        JAXFLASH_CASE(mul, Floats, a * b);
        JAXFLASH_CASE(min, Floats, a == a ? (a < b ? a : b) : a);
        JAXFLASH_CASE(max, Floats, a == a ? (a > b ? a : b) : a);
        JAXFLASH_CASE(lt, Floats, a < b);
        JAXFLASH_CASE(le, Floats, a <= b);
        JAXFLASH_CASE(eq, Floats, a == b);
        JAXFLASH_CASE(abs, Floats, Abs(a));
        JAXFLASH_CASE(int_add, Words, a + b);
        JAXFLASH_CASE(int_sub, Words, a - b);
        JAXFLASH_CASE(int_mul, Words, a * b);
        JAXFLASH_CASE(int_min, Ints, a < b ? a : b);
        JAXFLASH_CASE(int_max, Ints, a > b ? a : b);
        JAXFLASH_CASE(int_lt, Ints, a < b);
        JAXFLASH_CASE(int_le, Ints, a <= b);
        JAXFLASH_CASE(int_eq, Ints, a == b);
        JAXFLASH_CASE(int_abs, Words, Ints(a) < 0 ? -a : a);
        JAXFLASH_CASE(div, Floats, a / b);
        JAXFLASH_CASE(pow, Floats, EachLane(powf, a, b));
        JAXFLASH_CASE(atan2, Floats, EachLane(atan2f, a, b));
        JAXFLASH_CASE(floor, Floats, Floor(a));
        JAXFLASH_CASE(round, Floats, Round(a));
        JAXFLASH_CASE(sqrt, Floats, Sqrt(a));
        JAXFLASH_CASE(exp, Floats, a > 88.7228f ? Splat(kInfinity) : Exp(a));
        JAXFLASH_CASE(expm1, Floats, EachLane(expm1f, a));
        JAXFLASH_CASE(log, Floats, Log(a));
        JAXFLASH_CASE(log1p, Floats, Log1p(a));
        JAXFLASH_CASE(tanh, Floats, Tanh(a));
        JAXFLASH_CASE(erf, Floats, EachLane(erff, a));
        JAXFLASH_CASE(sin, Floats, EachLane(sinf, a));
        JAXFLASH_CASE(cos, Floats, EachLane(cosf, a));
        JAXFLASH_CASE(stop_gradient, Floats, a);
        JAXFLASH_CASE(to_int, Floats, __builtin_convertvector(a, Ints));
        JAXFLASH_CASE(to_float, Ints, __builtin_convertvector(a, Floats));
        JAXFLASH_CASE(floor_div, Ints, FloorDivide(a, b));
        JAXFLASH_CASE(mod, Ints, Words(a) - Words(FloorDivide(a, b)) * Words(b));
        JAXFLASH_CASE(shift_left, Words, a << b);
        JAXFLASH_CASE(shift_right, Ints, a >> b);
        JAXFLASH_CASE(int_and, Ints, a & b);
        JAXFLASH_CASE(int_or, Ints, a | b);
        JAXFLASH_CASE(int_xor, Ints, a ^ b);
        JAXFLASH_CASE(int_not, Ints, ~a);
    }
#undef JAXFLASH_CASE
  }

  const Problem& p_;
  const Bytecode& code_;
  Matrix memory_;
  std::vector<Register> registers_;  // one for each instruction
};

}  // namespace
}  // namespace jaxflash::cpu
