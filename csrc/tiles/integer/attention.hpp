// The tiles of runtime/attention_tiles.hpp.
#pragma once

#include "runtime/attention_tiles.hpp"
#include "tiles/tile.hpp"

namespace xplinear {
namespace {

#if defined(XPLINEAR_DOTS_LEVEL_PAIRS)

constexpr int kPairRows = kRegisters / 4;
constexpr Index kPairLanes = kLanes<float>, kPairStrip = 2 * kPairLanes;

// Calls `finish(row, vector, sum)` with each sum times its row's step.
template <int V, class Finish>
XPLINEAR_INLINE void pair_tile(const PairProduct& p, Index x_stride, Index x_step,
                               const LevelPair* w, Index w_stride, Finish finish) {
  U32 sums[kPairRows * V];
  XPLINEAR_UNROLL
  for (int i = 0; i < kPairRows * V; ++i) sums[i] = U32{};
  const LevelPair* x = p.x;
  const float* steps = p.row_steps;
  for (Index left = p.depth; left > 0; --left) {
    U32 columns[V];
    XPLINEAR_UNROLL
    for (int v = 0; v < V; ++v) columns[v] = read<U32>(w + v * kPairLanes);
    XPLINEAR_UNROLL
    for (int r = 0; r < kPairRows; ++r) {
      const U32 row = U32{} + read<LevelPair>(x + r * x_stride);
      XPLINEAR_UNROLL
      for (int v = 0; v < V; ++v) dot_level_pairs(sums[r * V + v], row, columns[v]);
    }
    x += x_step, w += w_stride;
    hold_back(x);
  }
  XPLINEAR_UNROLL
  for (int i = 0; i < kPairRows * V; ++i)
    finish(i / V, i % V, __builtin_convertvector((Vec<std::int32_t>)sums[i], F32) * steps[i / V]);
}

template <int V>
XPLINEAR_INLINE void score_tile(const PairProduct& p, Index stride, const float* query_steps) {
  float* const scores = p.sums;
  const Index scores_stride = p.sums_stride;
  pair_tile<V>(p, stride, 1, p.w, kPairStrip, [=](int r, int v, F32 sum) {
    write(scores + r * scores_stride + v * kPairLanes,
          sum * load<float>(query_steps + v * kPairLanes));
  });
}

void score_in_pairs(const PairProduct& p, Index stride, Index vectors, const float* query_steps) {
  vectors == 2 ? score_tile<2>(p, stride, query_steps) : score_tile<1>(p, stride, query_steps);
}

template <int V, bool Adds>
XPLINEAR_INLINE void mix_tile(const PairProduct& p, Index column, Index width, const float* earlier,
                              const float* fades) {
  float* const sums = p.sums;
  const Index stride = p.sums_stride;
  pair_tile<V>(p, 1, kPairStrip, p.w + column, width, [=](int r, int v, F32 sum) {
    const Index i = column + v * kPairLanes;
    if constexpr (Adds) sum = fma(load<float>(earlier + r * width + i), splat(fades[r]), sum);
    write(sums + r * stride + i, sum);
  });
}

void mix_in_pairs(const PairProduct& p, Index vectors, const float* earlier, const float* fades) {
  with_constant<false, true>(earlier != nullptr, [&](auto adds) {
    const Index width = vectors * kPairLanes;
    for (Index v = 0; v + 2 <= vectors; v += 2)
      mix_tile<2, adds>(p, v * kPairLanes, width, earlier, fades);
    if (vectors % 2) mix_tile<1, adds>(p, width - kPairLanes, width, earlier, fades);
  });
}

constexpr AttentionTiles kPairTiles{kPairRows, score_in_pairs, mix_in_pairs};
constexpr const AttentionTiles* kAttentionTiles = &kPairTiles;

#else

constexpr const AttentionTiles* kAttentionTiles = nullptr;

#endif

}  // namespace
}  // namespace xplinear
