// The one estimate of a product's work. Its unit is a vector FMA, of which a core does 4 to 8 in a
// nanosecond.
#pragma once

#include "runtime/types.hpp"

namespace xplinear {

// Of (rows, n) by (m, n), on vectors of `lanes`. Reading a vector of weights or inputs from afar
// takes as long as three FMAs, and finishing a vector of outputs as six and its activation's cost.
// Code that all instruction sets share counts in AVX2's lanes.
// A path that `fills_lanes` holds inputs in them, and so pays for no missing outputs.
static inline double product_work(Index rows, Index n, Index m, Index lanes = 8,
                                  int activation_cost = 0, bool fills_lanes = false) {
  const double height = rows, vectors = ceil_div(m, lanes);
  const double multiplying = (fills_lanes ? double(m) / lanes : vectors) * n * (height + 3);
  return multiplying + vectors * height * (6 + activation_cost) + height * n * 3 / lanes;
}

}  // namespace xplinear
