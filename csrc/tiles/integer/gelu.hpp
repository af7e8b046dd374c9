// The two GELUs in a third of the instructions, for sums whose inputs were rounded to 8 bits.
#pragma once

#include "runtime/integer_tiles.hpp"
#include "tiles/functions.hpp"

namespace xplinear {
namespace {

// z · Φ(z) = max(z, 0) + u · Φ(u), where u = -|z|.
template <int Count>
XPLINEAR_INLINE void apply_gelu(const GeluFit& fit, F32* z) {
  F32 u[Count], root[Count];
  // A step at a time, which keeps the CPU busy.
  const auto each = [](auto step) __attribute__((always_inline)) {
    XPLINEAR_UNROLL
    for (int i = 0; i < Count; ++i) step(i);
  };
  const F32 least = splat(fit.least);
  each([&](int i) { u[i] = at_least(in_register((F32)((U32)z[i] | 0x80000000)), least); });
  each([&](int i) { root[i] = splat(fit.q[0]); });
  XPLINEAR_UNROLL
  for (int power = 1; power < 5; ++power)
    each([&](int i) { root[i] = fma(root[i], u[i], splat(fit.q[power])); });
  each([&](int i) { root[i] *= u[i] - least; });
  XPLINEAR_UNROLL
  for (int squaring = 0; squaring < 3; ++squaring) each([&](int i) { root[i] *= root[i]; });
  each([&](int i) { z[i] = fma(u[i], root[i], at_least(z[i], F32{})); });
}

}  // namespace
}  // namespace xplinear
