// Quads of rounded inputs by quads of levels. Sums are exact, so bits do not depend on the tile.
#pragma once

#include "tiles/integer/rounding.hpp"
#include "tiles/tile.hpp"

namespace xplinear {
namespace {

constexpr int kBandVectors = kBand / kLanes<float>;

// Bytes from a tile's first vector of words, or of float scales, to another.
constexpr Index offset_in_pair(int vector, Index next_band) {
  return vector / kBandVectors * next_band + vector % kBandVectors * kVectorBytes;
}

XPLINEAR_INLINE void fetch_to_l2(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Fetches each line once, over a number of advances.
class Pace {
 public:
  XPLINEAR_INLINE Pace(const Fetch& fetch, Index advances)
      : next_(fetch.address), due_(next_), step_(ceil_div(fetch.bytes, advances)) {}

  XPLINEAR_INLINE void move_to(std::uintptr_t address) { next_ = due_ = address; }

  XPLINEAR_INLINE void advance() {
    due_ += step_;
    _Pragma("GCC unroll 1") for (; next_ < due_; next_ += kCacheLine) fetch_to_l2(next_);
  }

 private:
  std::uintptr_t next_, due_;
  Index step_;
};

// One row of the result, for a pair of bands.
XPLINEAR_INLINE void fetch_row(std::uintptr_t address) {
  XPLINEAR_UNROLL
  for (int i = 0; i < 4 * kPair; i += kCacheLine) fetch_to_l2(address + i);
}

XPLINEAR_INLINE U32 add_16_bits(U32 a, U32 b) {
  // Or GCC regroups the additions, and spills the products.
  return in_register((U32)((Vec<std::uint16_t>)a + (Vec<std::uint16_t>)b));
}

// The quads that are multiplied together.
constexpr int quads_at_once(Coding coding) { return centres_levels(coding) ? 2 : 1; }

// Adds to one row's sums the products of quad number `quad` from `step` on, or of two.
template <Coding C, int V, class Chunk>
XPLINEAR_INLINE void add_products(U32* sums, const U32* levels, const Chunk& x, Index step,
                                  int quad) {
  const auto inputs = [&](int i) {
    return splat(read<std::uint32_t>(x.levels + step * kStep + 4 * (quad + i)));
  };
  if constexpr (centres_levels(C)) {
    U32 halves[V];
    XPLINEAR_UNROLL
    for (int v = 0; v < V; ++v) halves[v] = in_register(dot_pairs(levels[v], inputs(0)));
    XPLINEAR_UNROLL
    for (int v = 0; v < V; ++v)
      halves[v] = add_16_bits(halves[v], splat(x.centres[2 * step + quad / 2]));
    XPLINEAR_UNROLL
    for (int v = 0; v < V; ++v) {
      halves[v] = add_16_bits(halves[v], dot_pairs(levels[V + v], inputs(1)));
      sums[v] = in_register(sums[v] + add_halves(halves[v]));
    }
  } else {
    const U32 four = inputs(0);
    XPLINEAR_UNROLL
    for (int v = 0; v < V; ++v) {
      if constexpr (kDotsQuads)
        dot_quads(sums[v], levels[v], four);
      else
        sums[v] = add_16_bits(sums[v], dot_pairs(levels[v], four));
    }
  }
}

// The same for R rows, whose V vectors of levels are in the unit at `words`.
template <Coding C, int R, int V, int Quad, class Chunk>
XPLINEAR_INLINE void add_quads(U32 (&sums)[R][V], const char* words, Index next_band, U32 table,
                               const Chunk* x, Index step) {
  constexpr int Q = quads_at_once(C);
  U32 levels[Q * V];
  XPLINEAR_UNROLL
  for (int i = 0; i < Q * V; ++i) {
    const char* word = words + offset_in_pair(i % V, next_band);
    levels[i] = i < V ? load_quad<C, Quad>(word, table) : load_quad<C, Quad + Q - 1>(word, table);
    if constexpr (flips_levels(C)) levels[i] ^= 0x80808080;
    if constexpr (R > 1) levels[i] = in_register(levels[i]);
  }
  XPLINEAR_UNROLL
  for (int r = 0; r < R; ++r) add_products<C, V>(sums[r], levels, x[r], step, Quad);
}

}  // namespace
}  // namespace xplinear
