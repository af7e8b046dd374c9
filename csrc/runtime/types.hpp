// Sizes and element types. Functions that the bindings and the instruction sets share are static,
// so that the linker can never hand a copy compiled for one set to another.
#pragma once

#include <cstddef>
#include <cstdint>

#define XPLINEAR_INLINE inline __attribute__((always_inline))
// For code that many templates call: one copy keeps the build short.
#define XPLINEAR_ONE_COPY __attribute__((noinline))
#define XPLINEAR_UNROLL _Pragma("GCC unroll 32")

namespace xplinear {

using Index = std::int64_t;

static constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
static constexpr Index larger(Index a, Index b) { return a < b ? b : a; }
static constexpr Index clamped(Index a, Index low, Index high) {
  return larger(low, smaller(a, high));
}
static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// No operand has bf16_pairs: it marks bfloat16 weights that a dot tile multiplies unwidened.
enum class Type : std::uint8_t { f32, f64, f16, bf16, i8, boolean, bf16_pairs };

struct TypeInfo {
  const char* name;
  Index size;
  bool is_floating;
};

// The types of operands, in the order of Type.
constexpr TypeInfo kTypes[] = {{"float32", 4, true},  {"float64", 8, true}, {"float16", 2, true},
                               {"bfloat16", 2, true}, {"int8", 1, false},   {"bool", 1, false}};

static constexpr Index size_of(Type type) {
  return kTypes[static_cast<int>(type == Type::bf16_pairs ? Type::bf16 : type)].size;
}

// Positions in the tables of formats/table.hpp and tiles/activations.hpp.
enum class FormatCode : std::uint8_t {};
enum class ActivationCode : std::uint8_t {};

}  // namespace xplinear
