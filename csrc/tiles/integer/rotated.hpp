// Rotated weights have one scale for a whole chunk, and so has X once it is rotated too. A tile
// then keeps its sums in registers, as integers, through the chunk.
#pragma once

#include "formats/quantized/rotation.hpp"
#include "tiles/integer/gelu.hpp"
#include "tiles/integer/products.hpp"

namespace xplinear {
namespace {

// A chunk of one row of X, rotated and rounded.
struct RotatedChunk {
  std::int8_t levels[kChunk];
  float scale;
  std::int32_t start;  // -zero · the levels' sum, as the tiles' sums begin
  std::uint32_t centres[kDotsQuads ? 2 : kChunk / 8];
};

void round_rotated(const Quantization& q, const FloatRows& from, char* chunks) {
  constexpr int lanes = kLanes<float>;
  constexpr auto add = [](I32 a, I32 b) { return (I32)((U32)a + (U32)b); };
  constexpr auto larger = [](I32 a, I32 b) { return larger_of(a, b); };
  const Index vectors = from.inputs / lanes;
  for (Index first = 0; first < from.rows; first += lanes) {
    RotatedChunk* const to = reinterpret_cast<RotatedChunk*>(chunks) + first;
    const Index rows = smaller(lanes, from.rows - first);
    F32 rotated[smaller(lanes, kMostRoundedRows)][kChunk / lanes];
    I32 each[lanes];
    XPLINEAR_UNROLL
    for (int i = 0; i < lanes; ++i) each[i] = I32{};
    for (Index row = 0; row < rows; ++row) {
      const float* x = from.x + (first + row) * from.stride;
      I32 peak{};
      const auto rotate_from = [&](Index i, auto blocks) __attribute__((always_inline)) {
        constexpr int count = decltype(blocks)::value * kRotatedVectors;
        F32 block[count];
        rotate<count / kRotatedVectors>(x + i * lanes, block);
        XPLINEAR_UNROLL
        for (int v = 0; v < count; ++v) {
          prefetch(address_of(x + (i + v) * lanes) + 4 * kChunk);
          peak = larger(peak, least_scales(Coding::bytes, block[v]));
          rotated[row][i + v] = block[v];
        }
      };
      Index i = 0;
      if constexpr (kRotatedVectors < 8)
        for (; i + 8 <= vectors; i += 8) rotate_from(i, std::integral_constant<int, 2>{});
      for (; i < vectors; i += kRotatedVectors) rotate_from(i, std::integral_constant<int, 1>{});
      each[row] = peak;
    }
    const Scales scales(combine_across(each, larger));
    for (Index row = 0; row < rows; ++row) {
      const F32 inverse = splat(scales.inverses[row]);
      U32 total{};
      std::int8_t* levels = to[row].levels;
      for (const F32 *x = rotated[row], *end = x + vectors; x < end; x += 4, levels += 4 * lanes) {
        XPLINEAR_UNROLL
        for (int v = 0; v < 4; ++v) total += round_into(levels + v * lanes, x[v], inverse);
      }
      each[row] = (I32)total;
      if (centres_levels(Coding::bytes)) set_centres(to[row], from.inputs);
    }
    // Unsigned, since the levels of NaN are any number.
    const I32 starts = (I32)((U32)combine_across(each, add) * std::uint32_t(-zero_of_sums(q)));
    // The rotation has shrunk X.
    const F32 whole = scales.values * float{kRotated};
    for (Index row = 0; row < rows; ++row) to[row].scale = whole[row], to[row].start = starts[row];
  }
}

// As many sums as leave registers for the levels, an input and, without quads, the products.
constexpr int rotated_vectors(int rows) { return rows == 1 || kRegisters > 16 ? 4 : 2; }
constexpr int kMostRotatedRows = kDotsQuads ? 6 : 4;

constexpr Index kHeaderBytes = 4 * kBand, kChunkBytes = kHeaderBytes + kChunk * kBand;
// A tile that is narrower than a pair of bands passes over each chunk several times.
constexpr Index kRotatedLead = rotated_vectors(2) * kLanes<float> < kPair ? kChunkBytes : 1024;

// What becomes of the totals after a chunk.
enum class Ending { kept, biased, gelu };

// The totals that a chunk adds to, and where they go.
struct Totals {
  const float* earlier;  // (rows, kPair)
  float* to;
  Index stride;
  const float* bias;
};

template <Ending E, int R, int V>
XPLINEAR_INLINE void add_scaled(const U32 (&sums)[R][V], const BandProduct& p, const char* scales,
                                const RotatedChunk* x, Totals totals, Index column) {
  constexpr int lanes = kLanes<float>;
  const float *earlier = totals.earlier + column, *bias = totals.bias + column;
  float* to = totals.to + column;
  const GeluFit* fit = p.gelu;
  F32 scale[V];
  XPLINEAR_UNROLL
  for (int v = 0; v < V; ++v) scale[v] = load<float>(scales + offset_in_pair(v, p.next_band));
  XPLINEAR_UNROLL
  for (int r = 0; r < R; ++r, to += totals.stride) {
    // Or GCC keeps what these point to in registers that the sums need.
    asm volatile("" : "+r"(earlier), "+r"(to));
    if constexpr (E != Ending::kept) asm volatile("" : "+r"(bias), "+r"(fit));
    const F32 x_scale = splat(x[r].scale);
    F32 z[V];
    XPLINEAR_UNROLL
    for (int v = 0; v < V; ++v) {
      z[v] = fma(__builtin_convertvector((I32)sums[r][v], F32), scale[v] * x_scale,
                 load<float>(earlier + r * kPair + v * lanes));
      if constexpr (E != Ending::kept) z[v] += load<float>(bias + v * lanes);
    }
    if constexpr (E == Ending::gelu) apply_gelu<V>(*fit, z);
    XPLINEAR_UNROLL
    for (int v = 0; v < V; ++v) write(to + v * lanes, z[v]);
  }
}

// The memory that a tile fetches, a little for each block of inputs.
struct TileFetches {
  Pace first, second;
  std::uintptr_t result, end_of_result;

  XPLINEAR_INLINE void advance(Index result_stride) {
    first.advance(), second.advance();
    if (result < end_of_result) fetch_row(result), result += result_stride;
  }
};

template <Ending E, int R>
XPLINEAR_INLINE void add_chunk(const BandProduct& p, const char* chunk, const RotatedChunk* x,
                               Index steps, Totals totals, TileFetches& fetches) {
  constexpr int lanes = kLanes<float>, V = rotated_vectors(R), Q = quads_at_once(Coding::bytes);
  const Index next_band = p.next_band, columns = V * lanes < kPair && next_band ? kPair : kBand;
  for (Index column = 0; column < columns; column += V * lanes) {
    const char* const scales = chunk + column / kBand * next_band + column % kBand * 4;
    const char* words = scales + kHeaderBytes;
    U32 sums[R][V];
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = splat<std::uint32_t>(x[i / V].start);
    Index step = 0;
    do {
      if (step % (kRotated / kStep) == 0) fetches.advance(p.result_stride);
      unrolled<kStep / 4 / Q>([&](auto turn) __attribute__((always_inline)) {
        add_quads<Coding::bytes, R, V, turn * Q>(sums, words, next_band, U32{}, x, step);
      });
      words += kStep / 4 * kWordRowBytes;
    } while (++step < steps);
    add_scaled<E>(sums, p, scales, x, totals, column);
  }
}

// It takes one pair after another itself: beside a few hundred inputs, a call for each would show.
template <Ending E, int R>
XPLINEAR_ONE_COPY void rotated_tile(const BandProduct& p, const float* starts) {
  const Index n = round_up(p.n, kRotated), last = E == Ending::kept ? n : (n - 1) / kChunk * kChunk;
  const Index turns = n / kRotated * (kPair / (rotated_vectors(R) * kLanes<float>));
  TileFetches fetches{{p.first, turns}, {p.second, turns}, 0, 0};
  for (Index pair = 0; pair < p.pairs; ++pair) {
    fetches.first.move_to(p.first.address + pair * p.first.stride);
    fetches.second.move_to(p.second.address + pair * p.second.stride);
    fetches.result = pair + 1 < p.pairs ? address_of(p.y + (pair + 1) * kPair) : p.result;
    fetches.end_of_result = fetches.result + R * p.result_stride;
    const auto* x = reinterpret_cast<const RotatedChunk*>(p.x);
    const char* chunk = p.band + 2 * pair * p.next_band;
    const float* earlier = starts;
    for (Index k = 0; k < last; k += kChunk, x += R, chunk += kChunkBytes, earlier = p.sums)
      add_chunk<Ending::kept, R>(p, chunk, x, smaller(kChunk, n - k) / kStep,
                                 {earlier, p.sums, kPair, p.sums}, fetches);
    for (int r = 0; E != Ending::kept && r < R; ++r)
      for (int i = 0; i < 4 * kPair; i += kCacheLine)
        prefetch(address_of(p.y + pair * kPair + r * p.y_stride) + i);
    if constexpr (E != Ending::kept)
      add_chunk<E, R>(p, chunk, x, (n - last) / kStep,
                      {earlier, p.y + pair * kPair, p.y_stride, p.bias + pair * kPair}, fetches);
  }
}

template <int R = kMostRotatedRows>
void multiply_rotated(const BandProduct& p) {
  if constexpr (R > 1) {
    if (p.rows < R) return multiply_rotated<R - 1>(p);
  }
  if (p.n == 0) return void(std::memset(p.sums, 0, R * kPair * sizeof(float)));
  alignas(64) static constexpr float kZeros[kMostRotatedRows * kPair] = {};
  alignas(64) float filled[R * kPair];
  std::uint32_t any_start = 0;
  for (int r = 0; r < R; ++r) any_start |= read<std::uint32_t>(&p.terms[r].start);
  for (int r = 0; any_start && r < R; ++r)
    for (int i = 0; i < kPair; i += kLanes<float>)
      write(filled + r * kPair + i, splat(p.terms[r].start));
  const float* starts = any_start ? filled : kZeros;
  if (!p.y) return rotated_tile<Ending::kept, R>(p, starts);
  (p.gelu ? rotated_tile<Ending::gelu, R> : rotated_tile<Ending::biased, R>)(p, starts);
}

}  // namespace
}  // namespace xplinear
