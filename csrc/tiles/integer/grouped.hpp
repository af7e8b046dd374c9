// An integer tile multiplies quads of rounded inputs by quads of levels, a group at a time. A
// group's sum is exact, and the groups are added in order, so bits do not depend on the tile.
#pragma once

#include "runtime/thresholds.hpp"
#include "tiles/integer/grouped_inputs.hpp"
#include "tiles/integer/products.hpp"

namespace xplinear {
namespace {

// One chunk of a band, for some rows.
struct IntegerTile {
  const Quantization& q;
  const Factors& factors;
  const char* words;
  Index steps;
  const RoundedChunk* x;
  float* sums;
  Lookahead ahead;  // advances at each group
};

constexpr int integer_vectors(int rows) {
  return static_cast<int>(smaller(rows == 1 || kRegisters > 16 ? 4 : 2, kBandVectors));
}

// Levels that are bytes already need no registers to be decoded in.
constexpr int most_integer_rows(Coding coding) {
  if (has_table(coding)) return 1;
  if (bits_of(coding) < 8 || integer_vectors(4) > 2) return 4;
  return kDotsQuads || kRegisters > 16 ? 6 : 4;
}

// Tiles have one row or an even number, which halves their code. Two of four beat six and two.
constexpr int next_integer_height(Index left, Index most) {
  return static_cast<int>(left == 1       ? 1
                          : left / 2 == 4 ? smaller(most, 4)
                                          : smaller(left & ~1, most));
}

// Whether every tile has registers for the totals of a whole band.
constexpr bool kTilesKeepBands = kRegisters > 16 && kDotsQuads&& kBandVectors == 2;

// The offsets' share is a small product of its own, before those of the levels.
template <int R>
XPLINEAR_INLINE void add_offsets(const IntegerTile& tile, const RoundedChunk* x, F32* totals) {
  constexpr int V = kBandVectors;
  const Index stride = group_of(tile.q) / kStep;
  _Pragma("GCC unroll 1") for (Index step = 0; step < tile.steps; step += stride) {
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i)
      accumulate(totals[i], splat(x[i / V].sums[step]),
                 load<float>(tile.factors.offsets[step] + i % V * kLanes<float>));
  }
}

template <Coding C, int R>
void integer_tile(IntegerTile& tile) {
  using U = UnitOf<C>;
  constexpr int lanes = kLanes<float>, V = integer_vectors(R);
  constexpr bool keeps_totals = R == 1 || kTilesKeepBands;
  const U32 table = load_table<C>(tile.q);
  const Index steps = tile.steps, within_group = group_of(tile.q) / kStep - 1;
  const RoundedChunk* const x = tile.x;
  Lookahead ahead = tile.ahead;
  for (Index column = 0; column < kBand; column += V * lanes) {
    const char* words = tile.words + 4 * column;
    const float* const scales = tile.factors.scales[0] + column;
    float* totals = tile.sums + column;
    F32 kept[R * V];
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i)
      if constexpr (keeps_totals) kept[i] = load<float>(totals + i / V * kPair + i % V * lanes);
    if constexpr (kTilesKeepBands)
      if (tile.q.has_offsets) add_offsets<R>(tile, x, kept);
    for (Index step = 0; step < steps;) {
      ahead.advance();
      const Index first = step;
      U32 sums[R][V];
      XPLINEAR_UNROLL
      for (int i = 0; i < R * V; ++i)
        sums[i / V][i % V] = splat<std::uint32_t>(x[i / V].starts[step]);
      do {
        constexpr int Q = quads_at_once(C);
        unrolled<U::quads / Q>([&](auto turn) __attribute__((always_inline)) {
          add_quads<C, R, V, turn * Q>(sums, words, 0, table, x, step);
        });
        step += 4 * U::quads / kStep, words += U::words * kWordRowBytes;
      } while (C != Coding::fives && C != Coding::sixes && (step & within_group));
      // Or GCC keeps the totals in registers that the sums need.
      if constexpr (!keeps_totals) asm("" : "+r"(totals));
      F32 scale[V];
      XPLINEAR_UNROLL
      for (int v = 0; v < V; ++v) scale[v] = load<float>(scales + first * kBand + v * lanes);
      XPLINEAR_UNROLL
      for (int r = 0; r < R; ++r) {
        const F32 x_scale = splat(x[r].scales[first]);
        XPLINEAR_UNROLL
        for (int v = 0; v < V; ++v) {
          U32 sum = sums[r][v];
          if constexpr (sums_in_16_bits(C)) sum = add_halves(sum);
          float* total = totals + r * kPair + v * lanes;
          F32& held = kept[r * V + v];
          held = fma(__builtin_convertvector((I32)sum, F32), scale[v] * x_scale,
                     keeps_totals ? held : load<float>(total));
          if constexpr (!keeps_totals) write(total, held);
        }
      }
    }
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i)
      if constexpr (keeps_totals) write(totals + i / V * kPair + i % V * lanes, kept[i]);
  }
  tile.ahead = ahead;
}

// The coding whose tiles serve `coding` too.
constexpr Coding tile_coding(Coding coding) {
  if (!kDotsQuads || kDotsSignedLevels) return coding;
  return has_table(coding) ? Coding::table : bits_of(coding) == 8 ? Coding::bytes : coding;
}

using IntegerTileFunction = void (*)(IntegerTile&);

// The tiles of a coding, for 1 to 6 rows.
template <Coding C, int... I>
constexpr IntegerTileFunction kIntegerTiles[] = {
    integer_tile<tile_coding(C), next_integer_height(I + 1, most_integer_rows(C))>...};

inline const IntegerTileFunction* integer_tiles_for(Coding coding) {
  const IntegerTileFunction* tiles = nullptr;
  with_constant<Coding::nibbles, Coding::small_bytes, Coding::bytes, Coding::fives, Coding::sixes,
                Coding::small_table, Coding::table>(
      coding, [&](auto chosen) { tiles = kIntegerTiles<chosen, 0, 1, 2, 3, 4, 5>; });
  return tiles;
}

// For tiles that leave the offsets out.
template <int R = 8 / kBandVectors>
void add_offsets_to_rows(const IntegerTile& tile, Index row, Index end) {
  constexpr int lanes = kLanes<float>, V = kBandVectors;
  for (; row + R <= end; row += R) {
    float* totals = tile.sums + row * kPair;
    F32 sums[R * V];
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i) sums[i] = load<float>(totals + i / V * kPair + i % V * lanes);
    add_offsets<R>(tile, tile.x + row, sums);
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i) write(totals + i / V * kPair + i % V * lanes, sums[i]);
  }
  if constexpr (R > 1) add_offsets_to_rows<1>(tile, row, end);
}

// The band at `header`, whose sums start at `sums`.
XPLINEAR_INLINE void multiply_band(const BandProduct& p, const char* header, float* sums,
                                   const Fetch& fetch) {
  const Quantization& q = p.q;
  const Index n = p.n, rows = p.rows;
  const bool widens = rows >= (has_table(q.coding) ? 2 : kLeastRowsToWiden);
  const Coding coding = !widens              ? q.coding
                        : is_small(q.coding) ? Coding::small_bytes
                                             : Coding::bytes;
  const IntegerTileFunction* tiles = integer_tiles_for(coding);
  const Index most = most_integer_rows(coding), whole_chunk = chunk_bytes(q, kChunk);
  const Index passes = ceil_div(rows, most) * (kBandVectors / integer_vectors(rows == 1 ? 1 : 2));
  // While a chunk is multiplied, the next is fetched at an even pace.
  const Index pace = spread(0, whole_chunk, passes * (kChunk / group_of(q))).step;
  const Index turns = ceil_div(rows, most) * larger(ceil_div(n, kChunk), 1);
  Pace other(fetch, turns);
  std::uintptr_t result = p.result + (sums - p.sums) * 4;
  const Index each = ceil_div(rows, turns);
  Index unfetched = rows;

  Factors factors;
  WideLevels wide;
  for (Index row = 0; row < rows; ++row)
    for (Index i = 0; i < kBand; i += kLanes<float>)
      write(sums + row * kPair + i, splat(p.terms[row].start));
  for (Index k = 0; k < n; k += kChunk, header += whole_chunk) {
    const Index inputs = round_up(smaller(kChunk, n - k), kBlock);
    const RoundedChunk* rounded = reinterpret_cast<const RoundedChunk*>(p.x) + k / kChunk * rows;
    IntegerTile tile{q,       factors, header + header_bytes(q, inputs),        inputs / kStep,
                     rounded, sums,    {address_of(header) + whole_chunk, pace}};
    expand_factors(q, header, 0, inputs, factors);
    if (!kTilesKeepBands && q.has_offsets) add_offsets_to_rows(tile, 0, rows);
    if (widens) tile.words = widen_levels(q, tile.words, inputs, wide);
    for (Index left = rows, height; left > 0; left -= height) {
      height = next_integer_height(left, most);
      other.advance();
      for (Index i = 0; i < each && unfetched > 0; ++i, --unfetched, result += p.result_stride)
        fetch_to_l2(result), fetch_to_l2(result + kCacheLine);
      tiles[height - 1](tile);
      tile.x += height, tile.sums += height * kPair;
    }
  }
}

void multiply_grouped(const BandProduct& p) {
  for (Index band = 0; band < (p.next_band ? 2 : 1); ++band)
    multiply_band(p, p.band + band * p.next_band, p.sums + band * kBand, band ? p.second : p.first);
}

}  // namespace
}  // namespace xplinear
