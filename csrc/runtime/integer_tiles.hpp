// What an instruction set offers for products in integers. Sets that differ only in these, such as
// those with VNNI, share the rest of their kernel.
#pragma once

#include "runtime/attention_tiles.hpp"
#include "runtime/bands.hpp"
#include "runtime/calls.hpp"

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
  Index bytes, stride;  // for a pair of bands, and from there to the next pair's
};

// A row's sums start from `start`, and are still to be multiplied by `factor`, which is mostly 1.
struct RowTerms {
  float start, factor;
};

// For u from `least` to 0, a GELU's gate is near ((u - least) · Q(u))⁸, and below it is 0.
struct GeluFit {
  float least, q[5];
};

// sums(r, c) = start(r) + Σₖ x(r, k) · w(c, k), for a strip of rows and the outputs of a pair of
// bands.
struct BandProduct {
  const Quantization& q;
  Index n, rows;
  const char* x;  // rounded: each chunk's rows, then the next chunk's
  const RowTerms* terms;
  float* sums;  // (rows, kPair)
  const char* band = nullptr;
  Index next_band = 0;  // bytes to the second, or 0 if there is none
  Fetch first{}, second{};
  // The part of the result that is written next, which is too narrow for the CPU to foresee.
  std::uintptr_t result = 0;
  Index result_stride = 0;
  // If `y` is set, it gets the sums plus a row of bias, through the GELU if there is one, and there
  // may be several whole pairs.
  float* y = nullptr;
  Index y_stride = 0, pairs = 1;
  const float* bias = nullptr;
  const GeluFit* gelu = nullptr;
};
constexpr Index kPair = 2 * kBand;

// A way to round X, with the tiles that multiply by it.
struct IntegerMethod {
  Index chunk_bytes;       // of one rounded row
  Index rounded_together;  // the most rows to give `round`
  Index least_strip,
      strip;      // the fewest rows that keep `multiply` efficient, and the most it takes
  bool finishes;  // whether `multiply` takes a `y`
  Index lead;     // how far ahead a lone strip should fetch its weights; 0 if it does so unasked
  void (*round)(const Quantization&, const FloatRows&, char* to);
  void (*multiply)(const BandProduct&);
};

// With few outputs, rounding X would take longer than multiplying floats.
static inline bool takes_integers(const Product& p) {
  return p.integer_tiles && !lies_in_rows(p.m) && p.quantization && !p.is_transposed &&
         p.y.type != Type::f64;
}

// Whether two products of one x, neither of them empty, may be JoinedProducts.
static inline bool can_join(const Product& a, const Product& b) {
  if (!takes_integers(a) || !takes_integers(b) || a.balance != b.balance) return false;
  const Quantization &p = *a.quantization, &q = *b.quantization;
  return p.coding == q.coding && p.scaling == q.scaling && p.span == q.span && p.zero == q.zero &&
         p.has_offsets == q.has_offsets && p.is_rotated == q.is_rotated;
}

struct IntegerTiles {
  IntegerMethod grouped, rotated;
  const AttentionTiles* attention;  // null where they would gain nothing
};

}  // namespace xplinear
