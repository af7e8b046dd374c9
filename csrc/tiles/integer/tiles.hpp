// An integer tile multiplies quads of rounded inputs by quads of levels, a group at a time. A
// group's sum is exact, and the groups are added in order, so bits do not depend on the tile.
#pragma once

#include "tiles/integer/rounding.hpp"
#include "tiles/tile.hpp"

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

XPLINEAR_INLINE U32 add_16_bits(U32 a, U32 b) {
  // Or GCC regroups the additions, and spills the products.
  return in_register((U32)((Vec<std::uint16_t>)a + (Vec<std::uint16_t>)b));
}

// The quads that are multiplied together.
constexpr int quads_at_once(Coding coding) { return centres_levels(coding) ? 2 : 1; }

// Adds to one row's sums the products of quad number `quad` from `step` on, or of two.
template <Coding C, int V>
XPLINEAR_INLINE void add_products(U32* sums, const U32* levels, const RoundedChunk& x, Index step,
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

constexpr int kBandVectors = kBand / kLanes<float>;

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

template <Coding C, int R>
void integer_tile(IntegerTile& tile) {
  using U = UnitOf<C>;
  constexpr int lanes = kLanes<float>, V = integer_vectors(R);
  constexpr bool keeps_totals = R == 1 || (kRegisters > 16 && kDotsQuads && V == 2);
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
      if constexpr (keeps_totals) kept[i] = load<float>(totals + i / V * kBand + i % V * lanes);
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
          constexpr int quad = turn * Q;
          U32 levels[Q * V];
          XPLINEAR_UNROLL
          for (int i = 0; i < Q * V; ++i) {
            const char* word = words + i % V * kVectorBytes;
            levels[i] =
                i < V ? load_quad<C, quad>(word, table) : load_quad<C, quad + Q - 1>(word, table);
            if constexpr (flips_levels(C)) levels[i] ^= 0x80808080;
            if constexpr (R > 1) levels[i] = in_register(levels[i]);
          }
          XPLINEAR_UNROLL
          for (int r = 0; r < R; ++r) add_products<C, V>(sums[r], levels, x[r], step, quad);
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
          float* total = totals + r * kBand + v * lanes;
          F32& held = kept[r * V + v];
          held = fma(__builtin_convertvector((I32)sum, F32), scale[v] * x_scale,
                     keeps_totals ? held : load<float>(total));
          if constexpr (!keeps_totals) write(total, held);
        }
      }
    }
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i)
      if constexpr (keeps_totals) write(totals + i / V * kBand + i % V * lanes, kept[i]);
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

}  // namespace
}  // namespace xplinear
