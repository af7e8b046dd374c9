// The two GELUs in a third of the instructions, for sums whose inputs were rounded to 8 bits.
#pragma once

#include "runtime/integer_tiles.hpp"
#include "tiles/functions.hpp"

namespace xplinear {
namespace {

// z · Φ(z) = max(z, 0) + u · Φ(u), where u = -|z|.
XPLINEAR_INLINE F32 fitted_gelu(const GeluFit& fit, F32 z) {
  const F32 u = at_least((F32)((U32)z | 0x80000000), splat(fit.least));
  F32 root = (u - fit.least) * polynomial(fit.q, u);
  root *= root, root *= root;
  return fma(u, root * root, at_least(z, F32{}));
}

}  // namespace
}  // namespace xplinear
