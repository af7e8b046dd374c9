// Level tiles on quantized weights: float arithmetic for a few rows.
#pragma once

#include "ops/product/loop_nest.hpp"
#include "tiles/level_tiles.hpp"

namespace xplinear {
namespace {

class LevelsPath : public PathBase<float> {
 public:
  static constexpr const char* kName = "levels";
  static constexpr bool kSumsAcrossLanes = false;

  static bool serves(const Product& p) {
    return p.quantization && !p.quantization->is_rotated && !p.is_transposed && !p.balance &&
           !lies_in_rows(p.m) && p.rows <= kMostLevelRows && p.n % kBlock == 0;
  }

  static BlockLimits limits(const Product& p, Distance) {
    return {kMostLevelRows, kMostLevelRows, kBand, 1024, larger(p.n, 1)};
  }

  LevelsPath(const PathBase<float>& base, ScratchLayout&) : PathBase<float>(base) {}

  void multiply(const Strip<float>& strip, Worker& worker) const {
    const Quantization& q = *p.quantization;
    const Region y = strip.region();
    const Slice& slice = strip.slice;
    const Index end = slice.k + slice.depth, lead = chunk_bytes(q, kChunk);
    Tile<float> block{};
    sums.describe(block, strip, worker);
    const bool fresh = !sums.start_from_terms(block, strip, y.columns) && slice.fresh;
    const bool are_nibbles = q.coding == Coding::nibbles;
    const Index chain = kChain >> has_short_chains(p);
    Factors factors;
    WideLevels wide;
    for (Index left = 0; left < y.columns; left += kBand) {
      for (Index k = slice.k; k < end; k += kChunk) {
        const ChunkPart part = locate_chunk(q, p.packed, p.n, y.column + left, k, end);
        for (const char* line = part.header; line < part.words; line += kCacheLine)
          prefetch(address_of(line) + lead);
        expand_factors(q, part.header, 0, part.end, factors);
        const auto whole =
            y.rows == 1 ? whole_chunk_tile(q, part.end, has_short_chains(p)) : nullptr;
        const auto tile = whole ? whole : level_tile_for(q, y.rows);
        for (Index at = 0, stop; at < part.end; at = stop) {
          stop = whole ? part.end : smaller(at + chain, part.end);
          const char* words = part.words + level_bytes(q.coding, at);
          tile({q, factors, are_nibbles ? words : widen_levels(q, words, stop - at, wide), at, stop,
                strip.x + (k + at - slice.k), strip.x_stride, block.sums + left, block.sums_stride,
                fresh && k + at == slice.k, address_of(words) + lead});
        }
      }
    }
    if (slice.ends) sums.write_out(block, y, 0, worker);
  }
};

}  // namespace
}  // namespace xplinear
