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

// Adds a chunk's sums to those before it. After the last, they may go straight to the result.
template <int R, int V>
XPLINEAR_INLINE void add_scaled(const U32 (&sums)[R][V], const BandProduct& p, Index column,
                                const char* scales, const RotatedChunk* x, bool is_first,
                                bool is_last) {
  constexpr int lanes = kLanes<float>;
  float* totals = p.sums + column;
  // Or GCC keeps the totals in registers that the sums need.
  asm("" : "+r"(totals));
  F32 scale[V];
  XPLINEAR_UNROLL
  for (int v = 0; v < V; ++v) scale[v] = load<float>(scales + offset_in_pair(v, p.next_band));
  const auto write_out = [&](auto earlier, float* to, Index stride,
                             auto finished) __attribute__((always_inline)) {
    XPLINEAR_UNROLL
    for (int r = 0; r < R; ++r, to += stride) {
      asm("" : "+r"(to));
      const F32 x_scale = splat(x[r].scale);
      XPLINEAR_UNROLL
      for (int v = 0; v < V; ++v) {
        const F32 sum = __builtin_convertvector((I32)sums[r][v], F32);
        write(to + v * lanes, finished(fma(sum, scale[v] * x_scale, earlier(r, v)), v));
      }
    }
  };
  const auto start = [&](int r, int) { return splat(p.terms[r].start); };
  const auto total = [&](int r, int v) { return load<float>(totals + r * kPair + v * lanes); };
  const auto unfinished = [](F32 z, int) { return z; };
  const bool is_direct = is_last && p.y;
  if (is_first && !is_direct) return write_out(start, totals, kPair, unfinished);
  if (!is_direct) return write_out(total, totals, kPair, unfinished);
  for (int i = 0; is_first && i < R * V; ++i)
    write(totals + i / V * kPair + i % V * lanes, start(i / V, 0));
  const float* bias = p.bias + column;
  const auto biased = [=](F32 z, int v) { return z + load<float>(bias + v * lanes); };
  if (!p.gelu) return write_out(total, p.y + column, p.y_stride, biased);
  const GeluFit& fit = *p.gelu;
  write_out(total, p.y + column, p.y_stride, [&](F32 z, int v) __attribute__((always_inline)) {
    return fitted_gelu(fit, biased(z, v));
  });
}

template <int R>
XPLINEAR_ONE_COPY void rotated_tile(const BandProduct& p) {
  constexpr int lanes = kLanes<float>, V = rotated_vectors(R), Q = quads_at_once(Coding::bytes);
  const Index n = round_up(p.n, kRotated), next_band = p.next_band;
  const Index turns = larger(n / kRotated * (kPair / (V * lanes)), 1);
  Pace first(p.first, turns), second(p.second, turns);
  std::uintptr_t result = p.result;
  const std::uintptr_t end_of_result = result + R * p.result_stride;
  const auto* x = reinterpret_cast<const RotatedChunk*>(p.x);
  const char* chunk = p.band;
  for (Index k = 0; k < n; k += kChunk, x += R, chunk += kChunkBytes) {
    const Index steps = smaller(kChunk, n - k) / kStep;
    for (Index column = 0; column < (next_band ? kPair : kBand); column += V * lanes) {
      const char* const scales = chunk + column / kBand * next_band + column % kBand * 4;
      const char* words = scales + kHeaderBytes;
      U32 sums[R][V];
      XPLINEAR_UNROLL
      for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = splat<std::uint32_t>(x[i / V].start);
      Index step = 0;
      do {
        if (step % (kRotated / kStep) == 0) {
          first.advance(), second.advance();
          if (result < end_of_result) fetch_row(result), result += p.result_stride;
        }
        unrolled<kStep / 4 / Q>([&](auto turn) __attribute__((always_inline)) {
          add_quads<Coding::bytes, R, V, turn * Q>(sums, words, next_band, U32{}, x, step);
        });
        words += kStep / 4 * kWordRowBytes;
      } while (++step < steps);
      add_scaled(sums, p, column, scales, x, k == 0, k + kChunk >= n);
    }
  }
}

template <int R = kMostRotatedRows>
void multiply_rotated(const BandProduct& p) {
  if constexpr (R > 1) {
    if (p.rows < R) return multiply_rotated<R - 1>(p);
  }
  if (p.n == 0) std::memset(p.sums, 0, R * kPair * sizeof(float));
  rotated_tile<R>(p);
}

}  // namespace
}  // namespace xplinear
