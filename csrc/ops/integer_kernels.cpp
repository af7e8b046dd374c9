// Compiled once for each instruction set; XPLINEAR_INTEGER_TILES names that set's table.

#include "tiles/integer/tiles.hpp"

namespace xplinear {
namespace {

// From here on, widening the levels to bytes once beats decoding them in every tile.
constexpr Index kLeastRowsToWiden = 9;

// The offsets' share is a small product of its own, which keeps it out of every tile.
void add_offsets(const IntegerTile& tile, Index rows) {
  constexpr int lanes = kLanes<float>;
  const Index stride = group_of(tile.q) / kStep;
  for (Index row = 0; row < rows; ++row) {
    float* totals = tile.sums + row * kBand;
    F32 sums[kBandVectors];
    XPLINEAR_UNROLL
    for (int v = 0; v < kBandVectors; ++v) sums[v] = load<float>(totals + v * lanes);
    for (Index step = 0; step < tile.steps; step += stride) {
      const F32 inputs = splat(tile.x[row].sums[step]);
      XPLINEAR_UNROLL
      for (int v = 0; v < kBandVectors; ++v)
        sums[v] = fma(inputs, load<float>(tile.factors.offsets[step] + v * lanes), sums[v]);
    }
    XPLINEAR_UNROLL
    for (int v = 0; v < kBandVectors; ++v) write(totals + v * lanes, sums[v]);
  }
}

void multiply_band(const BandProduct& product) {
  const auto& [q, band, n, rows, x, sums] = product;
  const bool widens = rows >= (has_table(q.coding) ? 2 : kLeastRowsToWiden);
  const Coding coding = !widens              ? q.coding
                        : is_small(q.coding) ? Coding::small_bytes
                                             : Coding::bytes;
  const IntegerTileFunction* tiles = integer_tiles_for(coding);
  const Index most = most_integer_rows(coding), whole_chunk = chunk_bytes(q, kChunk);
  // While a chunk is multiplied, the next is fetched at an even pace.
  const Index passes = ceil_div(rows, most) * (kBandVectors / integer_vectors(rows == 1 ? 1 : 2));
  const Index pace = spread(0, whole_chunk, passes * (kChunk / group_of(q))).step;

  Factors factors;
  WideLevels wide;
  for (Index i = 0; i < rows * kBand; i += kLanes<float>) write(sums + i, F32{});
  const char* header = band;
  for (Index k = 0; k < n; k += kChunk, header += whole_chunk) {
    const Index inputs = round_up(smaller(kChunk, n - k), kBlock);
    const RoundedChunk* rounded = x + k / kChunk * rows;
    IntegerTile tile{q,       factors, header + header_bytes(q, inputs),        inputs / kStep,
                     rounded, sums,    {address_of(header) + whole_chunk, pace}};
    expand_factors(q, header, 0, inputs, factors);
    if (q.has_offsets) add_offsets(tile, rows);
    if (widens) tile.words = widen_levels(q, tile.words, inputs, wide);
    for (Index left = rows, height; left > 0; left -= height) {
      height = next_integer_height(left, most);
      tiles[height - 1](tile);
      tile.x += height, tile.sums += height * kBand;
    }
  }
}

}  // namespace

extern const IntegerTiles XPLINEAR_INTEGER_TILES = {round_rows, multiply_band};

}  // namespace xplinear
