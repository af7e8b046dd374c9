// Calls that treat each row alone. They compute in float, on any strides.
#pragma once

#include "runtime/calls.hpp"

namespace xplinear {

enum class RowFunction : std::uint8_t {
  copy,  // (a), perhaps to another type
  add,   // (a, b), as are the next three
  subtract,
  multiply,
  divide,
  rotary,      // (x, cos, sin): x · cos + (-x's second half, its first half) · sin
  layer_norm,  // (x, residual, weight, bias), of which all but x may be absent
  rms_norm     // the same, with no mean taken out
};

struct RowFunctionInfo {
  const char* name;
  int needed_operands;
};
constexpr RowFunctionInfo kRowFunctions[] = {{"copy", 1},       {"add", 2},     {"subtract", 2},
                                             {"multiply", 2},   {"divide", 2},  {"rotary", 3},
                                             {"layer_norm", 1}, {"rms_norm", 1}};

static constexpr bool is_elementwise(RowFunction function) {
  return function < RowFunction::rotary;
}

constexpr int kRowOperands = 4;

struct RowCall {
  RowFunction function;
  Index rows, columns;
  Operand operands[kRowOperands];
  Operand y, sum;  // `sum`, if present, gets a norm's x + residual
  float epsilon;
};

}  // namespace xplinear
