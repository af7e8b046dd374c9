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
  Index sums_stride;
};

// A strip's queries fill two vectors.
struct AttentionTiles {
  Index rows;
  // x is (keys, depth), `stride` apart. w has a strip in each row, of which so many
  // `vectors` are computed.
  void (*score)(const PairProduct&, Index stride, Index vectors, const float* query_steps);
  // x is transposed, with a strip in each row. Rows of w have so many `vectors`. So do those of
  // `earlier`, which if set are multiplied by their `fades` and added.
  void (*mix)(const PairProduct&, Index vectors, const float* earlier, const float* fades);
};

}  // namespace xplinear
