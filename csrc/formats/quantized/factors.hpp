// A chunk's scales and offsets as floats, so that tiles need not know how they are stored.
#pragma once

#include "formats/quantized/levels.hpp"

namespace xplinear {
namespace {

// Tiles take their factors anew after this many inputs.
inline Index group_of(const Quantization& q) { return smaller(q.span, kBlock); }

// A row for each kStep inputs, of which only those that start a group are set.
struct Factors {
  alignas(64) float scales[kChunk / kStep][kBand];
  float offsets[kChunk / kStep][kBand];
};

template <Scaling S>
XPLINEAR_INLINE F32 load_factor(const char* item) {
  if constexpr (S == Scaling::half) return load_f16(item);
  if constexpr (S == Scaling::single) return load<float>(item);
  if constexpr (S == Scaling::nested) return load_i8(item);
  if constexpr (S == Scaling::exponent) {
    const U32 e = (U32) __builtin_convertvector(load_i8(item), I32) & 255;
    return (F32)(e < 2 ? (e + 1) << 21 : (e - 1) << 23);
  }
}

// Those of the chunk's inputs from `begin`, which starts a group, to `end`.
XPLINEAR_ONE_COPY void expand_factors(const Quantization& q, const char* header, Index begin,
                                      Index end, Factors& factors) {
  constexpr int lanes = kLanes<float>, vectors = kBand / lanes;
  const Index group = group_of(q), stride = span_bytes(q), shift = __builtin_ctzll(q.span);
  with_constant<Scaling::half, Scaling::nested, Scaling::single, Scaling::exponent>(
      q.scaling, [&](auto scaling) {
        constexpr Index size = factor_bytes(scaling);
        for (int i = 0; i <= q.has_offsets; ++i) {
          const char* first = header + outer_bytes(q) + i * size * kBand;
          auto* rows = i ? factors.offsets : factors.scales;
          [[maybe_unused]] F32 outer[vectors];
          if constexpr (scaling == Scaling::nested)
            for (int v = 0; v < vectors; ++v)
              outer[v] = load_f16(header + 2 * (i * kBand + v * lanes)) * (i ? -1.0f : 1.0f);
          for (Index k = begin; k < end; k += group) {
            XPLINEAR_UNROLL
            for (int v = 0; v < vectors; ++v) {
              F32 factor = load_factor<scaling>(first + (k >> shift) * stride + v * lanes * size);
              if constexpr (scaling == Scaling::nested) factor *= outer[v];
              write(rows[std::size_t(k) / kStep] + v * lanes, factor);
            }
          }
        }
      });
}

// Adding -0 changes no bit.
XPLINEAR_INLINE F32 offsets_at(const Quantization& q, const Factors& factors, Index step,
                               Index column) {
  return q.has_offsets ? load<float>(factors.offsets[step] + column) : splat(-0.0f);
}

// The part of a run of inputs that lies in one chunk of a band.
struct ChunkPart {
  const char* header;
  const char* words;  // of input `begin`
  Index begin, end;   // within the chunk
};

// The first part of inputs k to `end`, where k starts a block.
XPLINEAR_INLINE ChunkPart locate_chunk(const Quantization& q, const char* packed, Index n,
                                       Index output, Index k, Index end) {
  const Index begin = k % kChunk, start = k - begin;
  const char* header = packed + chunk_offset(q, n, output, k);
  return {header,
          header + header_bytes(q, smaller(kChunk, n - start)) + level_bytes(q.coding, begin),
          begin, smaller(kChunk, end - start)};
}

}  // namespace
}  // namespace xplinear
