// A prepared operation has all that arrays cannot say: their types, and the options. It is created
// once, reshaped for each call's arrays into one of the kernel's calls, and that is run.
#pragma once

#include <utility>

#include "ops/prepared/packed_shape.hpp"
#include "platform/machine.hpp"
#include "runtime/integer_tiles.hpp"

namespace xplinear {
namespace {

struct Operation {
  Type x{}, w{}, b{}, y{};  // for attention, b is that of the bias
  ActivationCode activation{};
  bool is_in_out = false;  // whether W is (n, m); packed weights are then multiplied untransposed
  bool may_pair = false;   // whether bfloat16 instructions may be used, which drop subnormals
  bool quantize_inputs = false;
  Index batch_ndim = 0;
  WeightFormat format;   // of packed weights
  Index table_rows = 0;  // of those whose rows are looked up

  Type q{}, k{}, v{}, sinks{}, sums{};
  double scale = 1, softcap = 0;
  Index group = 1;  // of query heads that share a head of K and V
  Index lowest = -kMostElements, highest = kMostElements;
  bool ends_at_last_key = false;  // whether those two count from the number of keys

  bool pairs(Type of_x, Type of_w) const {
    return may_pair && of_x == Type::bf16 && of_w == Type::bf16 && kMachine.multiplies_bfloat16;
  }
};

constexpr const char* kMisshapen = "the shapes do not fit";

// `call` will point into `shape`.
inline void aim_at_packed(const Operation& operation, const IntegerTiles* tiles, const char* packed,
                          const PackedShape& shape, Product& call) {
  call.packed = packed, call.format = shape.code, call.is_transposed = operation.is_in_out;
  call.quantization = shape.quantization(), call.balance = shape.balance_in(packed);
  call.integer_tiles = operation.quantize_inputs ? tiles : nullptr;
}

// Reshaping gives null, or what is wrong with the arrays. The result must not be empty.
XPLINEAR_INLINE const char* reshape_product(const Operation& operation, const Kernels& kernels,
                                            const IntegerTiles* tiles, const View& x, View& w,
                                            const View& b, const View& y, PackedShape& shape,
                                            Product& call) {
  call.activation = operation.activation, call.pairs = false;
  if (operation.format.is_given()) {
    if (operation.batch_ndim) return "packed weights have no batch axes";
    if (!describe_inputs(x, b, y, 0, call)) return kMisshapen;
    const bool turns = operation.is_in_out;
    const char* problem =
        shape.set(kernels, operation.format, turns ? call.n : call.m, turns ? call.m : call.n);
    if (problem || (problem = shape.check(w))) return problem;
    aim_at_packed(operation, tiles, w.data, shape, call);
    return nullptr;
  }
  if (const int last = w.shape.ndim - 1; operation.is_in_out && last > 0) {
    std::swap(w.shape.length[last], w.shape.length[last - 1]);
    std::swap(w.stride[last], w.stride[last - 1]);
  }
  call.pairs = operation.pairs(x.type, w.type);
  const bool fits = 0 <= operation.batch_ndim && operation.batch_ndim <= kMostAxes &&
                    describe(x, w, b, y, operation.batch_ndim, call);
  return fits ? nullptr : kMisshapen;
}

// Of (Q, K, V, mask, bias, sinks, saved, ...), whose last has a head for each query head. Sets all
// of `call` that `describe` does not.
inline bool split_into_groups(const Operation& operation, const IntegerTiles* tiles,
                              View* const* views, int count, Attention& call) {
  const Index origin = operation.ends_at_last_key ? from_end(*views[1], 2) : 0;
  call.lowest = clamped(operation.lowest, -2 * kMostElements, 2 * kMostElements) + origin;
  call.highest = clamped(operation.highest, -2 * kMostElements, 2 * kMostElements) + origin;
  call.scale = operation.scale, call.softcap = operation.softcap;
  call.integer_tiles = operation.quantize_inputs ? tiles : nullptr;
  const Index group = operation.group, heads = from_end(*views[count - 1], 3);
  if (group == 1) return true;
  const int ndim = views[count - 1]->shape.ndim;
  if (group < 1 || ndim < 3 || ndim >= kMostAxes || heads % group) return false;
  for (int i = 0; i < count; ++i) split_heads(*views[i], heads, group);
  return true;
}

inline AttentionViews attention_views(View* const* v) {
  return {*v[0], *v[1], *v[2], *v[3], *v[4], *v[5], *v[6]};
}

// Of (Q, K, V, mask, bias, sinks, saved, Y).
inline const char* reshape_attention(const Operation& operation, const IntegerTiles* tiles,
                                     View* const* views, Attention& call) {
  const View& y = *views[7];
  const bool fits = split_into_groups(operation, tiles, views, 8, call) &&
                    describe(attention_views(views), y, {y.data, y.type}, call);
  return fits ? nullptr : kMisshapen;
}

}  // namespace
}  // namespace xplinear
