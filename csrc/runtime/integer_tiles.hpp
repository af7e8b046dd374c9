// What an instruction set offers for products in integers. Sets that differ only in these, such as
// those with VNNI, share the rest of their kernel.
#pragma once

#include "runtime/bands.hpp"

namespace xplinear {

// A chunk of one row of X, rounded to 8 bits. The middle arrays have an item for each kStep
// inputs, and those of one group are alike.
struct RoundedChunk {
  std::int8_t levels[kChunk];
  float scales[kChunk / kStep];
  std::int32_t starts[kChunk / kStep];  // -zero · the group's sum, as the tiles' sums begin
  float sums[kChunk / kStep];           // scale · the group's sum, for the weights' offsets
  std::uint32_t centres[kChunk / 8];    // see `centres_levels`
};

// sums(r, c) = Σₖ x(r, k) · w(c, k), for the outputs of one band.
struct BandProduct {
  const Quantization& q;
  const char* band;
  Index n, rows;
  const RoundedChunk* x;  // each chunk's rows, then the next chunk's
  float* sums;            // (rows, kBand)
};

struct IntegerTiles {
  // From rows of kChunk floats, of which the first `inputs`, in whole blocks, count.
  void (*round)(const Quantization&, const float* x, Index rows, Index inputs, RoundedChunk* to);
  void (*multiply)(const BandProduct&);
};

}  // namespace xplinear
