// Attention's two products in 16-bit integers, for the sets that have a dot product of them.
#pragma once

#include "runtime/types.hpp"

namespace xplinear {

// Two levels of 16 bits, the first in the low half.
using LevelPair = std::uint32_t;

// `rows` rows of sums(r, c) = Σₖ x(r, k) · w(k, c), over pairs. They must fit 32 bits.
struct PairProduct {
  const LevelPair *x, *w;
  Index depth;
  const float* row_steps;  // what a level of each row stands for
  float* sums;
};

// A strip's queries fill two vectors.
struct AttentionTiles {
  Index rows;
  // x is (keys, depth), `stride` apart. w and the sums have a strip in each row, of which so many
  // `vectors` are computed.
  void (*score)(const PairProduct&, Index stride, Index vectors, const float* query_steps);
  // x is transposed, with a strip in each row. Rows of w and of the sums have so many `vectors`.
  // The old sums are multiplied by their rows' `fades`, or dropped if that is null.
  void (*mix)(const PairProduct&, Index vectors, const float* fades);
};

}  // namespace xplinear
