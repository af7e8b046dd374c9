// Decodes quantized weights into scratch memory.
#pragma once

#include "formats/quantized/factors.hpp"
#include "formats/quantized/rotation.hpp"

namespace xplinear {
namespace {

// One vector of outputs, `column` into its band. Writes whole steps of rows.
template <int Bits>
XPLINEAR_ONE_COPY void expand_vector(const Quantization& q, const ChunkPart& part,
                                     const Factors& factors, Index column, float* __restrict to,
                                     Index stride) {
  using Levels = FloatLevels<Bits>;
  const F32 excess[] = {Levels::excess(0, q.zero), Levels::excess(1, q.zero)};
  const char* words = part.words + 4 * column;
  const Index group_start = -group_of(q), end = part.end;
  for (Index k = part.begin; k < end; k += kStep, words += Bits / 2 * kWordRowBytes) {
    const Index step = std::size_t(k & group_start) / kStep;
    const F32 scale = load<float>(factors.scales[step] + column);
    const F32 offset = offsets_at(q, factors, step, column);
    XPLINEAR_UNROLL
    for (int pair = 0; pair < kStep / 2; ++pair) {
      const U32 source = Levels::source(words, pair);
      for (int i = 0; i < 2; ++i, to += stride)
        write(to, fma(Levels::raised(source, i) - excess[i], scale, offset));
    }
  }
}

// Writes a row for each of `depth` inputs from k on, and up to the end of their block. It holds
// `width` outputs from `first` on, in whole vectors. `first` starts a vector, and k a block.
XPLINEAR_ONE_COPY void expand_quantized(const Quantization& q, const char* packed, Index n,
                                        Index first, Index width, Index k, Index depth, float* to,
                                        Index stride) {
  // The rows that a band's vectors write in turn should stay in the L1 cache.
  constexpr Index kMostInputs = kRotated;
  if (q.is_rotated) depth = round_up(depth, kRotated);
  const bool are_nibbles = q.coding == Coding::nibbles;
  const auto expand = are_nibbles ? expand_vector<4> : expand_vector<8>;
  Factors factors;
  WideLevels wide;
  for (Index output = first, next; output < first + width; output = next) {
    next = smaller(output - output % kBand + kBand, first + width);
    for (Index at = k; at < k + depth;) {
      const ChunkPart chunk = locate_chunk(q, packed, n, output, at, k + depth);
      expand_factors(q, chunk.header, chunk.begin, chunk.end, factors);
      for (ChunkPart part = chunk; part.begin < chunk.end; part.begin = part.end) {
        part.end = smaller(part.begin + kMostInputs, chunk.end);
        part.words = chunk.words + level_bytes(q.coding, part.begin - chunk.begin);
        if (!are_nibbles) part.words = widen_levels(q, part.words, part.end - part.begin, wide);
        for (Index i = output; i < next; i += kLanes<float>) {
          float* rows = to + (at - k) * stride + i - first;
          expand(q, part, factors, i % kBand, rows, stride);
          if (q.is_rotated) rotate_back(rows, stride);
        }
        at += part.end - part.begin;
      }
    }
  }
}

}  // namespace
}  // namespace xplinear
