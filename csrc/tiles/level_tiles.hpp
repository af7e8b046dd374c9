// A level tile is a panel tile for a few rows, on quantized weights that it decodes in registers.
// It adds the same products in the same order, so its bits are those of the decoded weights.
#pragma once

#include "formats/quantized/factors.hpp"
#include "tiles/tile.hpp"

namespace xplinear {
namespace {

// Beyond, decoding once into scratch is faster.
constexpr int kMostLevelRows = 4;

// Where a band is two vectors, one row's FMAs would wait for each other, so a tile takes both
// chains of a whole chunk side by side.
constexpr bool kTakesWholeChunks = kBand / kLanes<float> == 2;

// One chain of a band, or all those: inputs `begin` to `end` of a chunk, in whole blocks.
struct LevelTile {
  const Quantization& q;
  const Factors& factors;
  const char* words;
  Index begin, end;
  const float* x;
  Index x_stride;
  float* sums;
  Index sums_stride;
  bool fresh;
  std::uintptr_t ahead;  // packed levels to fetch, as many as the tile's
};

// A float16 scale times the levels' excess is exact. Where there are no offsets, it can take their
// place, and so spare a subtraction.
inline bool can_fold_excess(const Quantization& q) {
  return q.scaling == Scaling::half && !q.has_offsets;
}

template <int Bits, bool FoldsExcess, int R, int Chains = 1, int Length = kChain>
void level_tile(const LevelTile& tile) {
  constexpr int lanes = kLanes<float>;
  constexpr int W = smaller(R == 1 || kRegisters > 16 ? 4 : 2, kBand / lanes), V = Chains * W;
  constexpr int turn = 32 / Bits;  // the inputs in a word
  using Levels = std::conditional_t<Bits == 8 && FoldsExcess && kTakesWholeChunks, ConvertedLevels,
                                    FloatLevels<Bits, FoldsExcess>>;
  const F32 excess[] = {Levels::excess(0, tile.q.zero), Levels::excess(1, tile.q.zero)};
  const Index x_stride = tile.x_stride, group = group_of(tile.q);
  const Index pace = level_bytes(tile.q.coding, turn) * V * lanes / kBand;
  std::uintptr_t ahead = tile.ahead;
  for (Index column = 0; column < kBand; column += W * lanes) {
    const char* words = tile.words + 4 * column;
    const float* x = tile.x;
    F32 sums[R][V];
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = F32{};
    for (Index k = tile.begin; k < (Chains > 1 ? Length : tile.end); k += group) {
      F32 scales[V], stored[2 * V];
      XPLINEAR_UNROLL
      for (int v = 0; v < V; ++v) {
        const Index step = std::size_t(k + v / W * Length) / kStep, first = column + v % W * lanes;
        scales[v] = load<float>(tile.factors.scales[step] + first);
        stored[v] =
            FoldsExcess ? scales[v] * -excess[0] : offsets_at(tile.q, tile.factors, step, first);
        stored[V + v] = FoldsExcess ? scales[v] * -excess[1] : scales[v];
      }
      const F32* factors = stored;
      _Pragma("GCC unroll 1") for (const float* end = x + group; x < end; x += turn) {
        XPLINEAR_UNROLL
        for (int line = 0; line < V * kVectorBytes; line += kCacheLine) prefetch(ahead + line);
        XPLINEAR_UNROLL
        for (int pair = 0; pair < turn / 2; ++pair) {
          // Few registers have no room for these. The compiler would spill sums instead.
          if constexpr (kRegisters == 16) asm("" : "+r"(factors));
          F32 weights[2][V];
          XPLINEAR_UNROLL
          for (int v = 0; v < V; ++v) {
            const int later = v / W * Length;  // inputs
            const auto source =
                Levels::source(words + later / turn * kWordRowBytes + v % W * kVectorBytes, pair);
            XPLINEAR_UNROLL
            for (int i = 0; i < 2; ++i) {
              const F32 raised = Levels::raised(source, i);
              weights[i][v] = FoldsExcess ? fma(raised, scales[v], factors[i * V + v])
                                          : fma(raised - excess[i], factors[V + v], factors[v]);
              if constexpr (R == 1)
                accumulate(sums[0][v], splat(x[later + 2 * pair + i]), weights[i][v]);
            }
          }
          if constexpr (R > 1) {
            XPLINEAR_UNROLL
            for (int j = 0; j < 2 * R * V; ++j) {
              const int i = j / (R * V), r = j / V % R, v = j % V;
              accumulate(sums[r][v], splat(x[r * x_stride + 2 * pair + i]), weights[i][v]);
            }
          }
        }
        words += kWordRowBytes, ahead += pace;
      }
    }
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i) {
      float* total = tile.sums + i / V * tile.sums_stride + column + i % W * lanes;
      const bool fresh = tile.fresh && i % V < W;
      write(total, fresh ? sums[i / V][i % V] : load<float>(total) + sums[i / V][i % V]);
    }
  }
}

using LevelTileFunction = void (*)(const LevelTile&);

inline int kind_of_level_tile(const Quantization& q) {
  return 2 * (q.coding == Coding::nibbles) + can_fold_excess(q);
}

// For all the chains in one row's chunk of so many inputs, or null. Short chains are those of
// rotated weights, whose zero of 128 can be folded too.
inline LevelTileFunction whole_chunk_tile(const Quantization& q, Index inputs,
                                          bool has_short_chains) {
  if constexpr (kTakesWholeChunks) {
    static constexpr LevelTileFunction tiles[] = {
        level_tile<8, false, 1, 2>, level_tile<8, true, 1, 2>, level_tile<4, false, 1, 2>,
        level_tile<4, true, 1, 2>};
    static constexpr LevelTileFunction rotated[] = {
        level_tile<8, true, 1>, level_tile<8, true, 1, 2, kRotated>,
        level_tile<8, true, 1, 3, kRotated>, level_tile<8, true, 1, 4, kRotated>};
    if (has_short_chains) return rotated[inputs / kRotated - 1];
    if (inputs == kChunk) return tiles[kind_of_level_tile(q)];
  }
  return nullptr;
}

// Levels other than nibbles must be widened for it. Folding costs bytes a shift, and registers.
inline LevelTileFunction level_tile_for(const Quantization& q, Index rows) {
  static constexpr LevelTileFunction tiles[][kMostLevelRows] = {
      {level_tile<8, false, 1>, level_tile<8, false, 2>, level_tile<8, false, 3>,
       level_tile<8, false, 4>},
      {level_tile<8, true, 1>, level_tile<8, false, 2>, level_tile<8, false, 3>,
       level_tile<8, false, 4>},
      {level_tile<4, false, 1>, level_tile<4, false, 2>, level_tile<4, false, 3>,
       level_tile<4, false, 4>},
      {level_tile<4, true, 1>, level_tile<4, true, 2>, level_tile<4, true, 3>,
       level_tile<4, true, 4>}};
  return tiles[kind_of_level_tile(q)][rows - 1];
}

}  // namespace
}  // namespace xplinear
