// What an instruction set offers for products in integers. Sets that differ only in these, such as
// those with VNNI, share the rest of their kernel.
#pragma once

#include "runtime/attention_tiles.hpp"
#include "runtime/bands.hpp"

namespace xplinear {

// Up to kMostRoundedRows rows of one chunk of X, padded with zeros to whole blocks.
struct FloatRows {
  const float* x;
  Index stride, rows, inputs;
};
constexpr Index kMostRoundedRows = 12;

// Memory to fetch during a product, at an even pace.
struct Fetch {
  std::uintptr_t address;
  Index bytes;
};

// sums(r, c) = Σₖ x(r, k) · w(c, k), for a strip of rows and the outputs of a pair of bands.
struct BandProduct {
  const Quantization& q;
  const char* band;
  Index next_band;  // bytes to the second, or 0 if there is none
  Index n, rows;
  const char* x;  // rounded: each chunk's rows, then the next chunk's
  float* sums;    // (rows, kPair)
  Fetch first, second;
  // The part of the result that is written next, which is too narrow for the CPU to foresee.
  std::uintptr_t result;
  Index result_stride;
};
constexpr Index kPair = 2 * kBand;

// A way to round X, with the tiles that multiply by it.
struct IntegerMethod {
  Index chunk_bytes;  // of one rounded row
  Index strip;        // the most rows to give `multiply`
  Index lead;  // how far ahead a lone strip should fetch its weights; 0 if it does so unasked
  void (*round)(const Quantization&, const FloatRows&, char* to);
  void (*multiply)(const BandProduct&);
};

struct IntegerTiles {
  IntegerMethod grouped, rotated;
  const AttentionTiles* attention;  // null where they would gain nothing
};

}  // namespace xplinear
