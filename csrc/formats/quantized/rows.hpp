// Decodes the quantized weights of few outputs, which lie row by row.
#pragma once

#include "formats/quantized/factors.hpp"
#include "formats/quantized/rotation.hpp"

namespace xplinear {
namespace {

// One chunk of a row, up to the end of its last block.
XPLINEAR_ONE_COPY void expand_row_chunk(const Quantization& q, const char* chunk, Index inputs,
                                        float* __restrict to) {
  constexpr int lanes = kLanes<float>;
  const Index spans = spans_in(q, inputs), padded = whole_blocks(q, inputs);
  const Index shift = __builtin_ctzll(q.span);
  float factors[2][kChunk / kStep];
  with_constant<Scaling::single, Scaling::half, Scaling::nested, Scaling::exponent>(
      q.scaling, [&](auto scaling) {
        const char* items = chunk + outer_bytes(q) / kBand;
        for (int i = 0; i <= q.has_offsets; ++i, items += spans * factor_bytes(scaling))
          for (Index span = 0; span < spans; span += lanes) {
            F32 factor = load_factor<scaling>(items + span * factor_bytes(scaling));
            if constexpr (scaling == Scaling::nested)
              factor *= load_one_f16(chunk + 2 * i) * (i ? -1.0f : 1.0f);
            write(factors[i] + span, factor);
          }
      });
  const char* levels = chunk + row_header_bytes(q, inputs);
  char wide[kChunk + kVectorBytes];
  if (bits_of(q.coding) == 4) {
    for (int half = 0; half < 2; ++half)
      for (Index i = 0; i < padded / 2; i += kVectorBytes) {
        U32 nibbles = read<U32>(levels + i) >> 4 * half & byte_mask(4);
        if (has_table(q.coding)) nibbles = look_up(repeat_table(q.table), nibbles);
        write(wide + half * padded / 2 + i, nibbles ^ 0x80808080);
      }
    levels = wide;
  }
  const F32 excess = splat<float>(q.zero - 128);
  const bool has_offsets = q.has_offsets;
  const auto expand = [&](auto steps) __attribute__((always_inline)) {
    constexpr int count = steps * kStep;
    for (Index k = 0; k < padded; k += count) {
      const F32 scale = splat(factors[0][k >> shift]);
      const F32 offset = splat(has_offsets ? factors[1][k >> shift] : -0.0f);
      XPLINEAR_UNROLL
      for (int i = 0; i < count; i += lanes)
        write(to + k + i, fma(load_i8(levels + k + i) - excess, scale, offset));
    }
  };
  with_constant<1, 2>(static_cast<int>(group_of(q) / kStep), expand);
  for (Index k = 0; q.is_rotated && k < padded; k += kRotated) rotate_back_in_a_row(to + k);
}

}  // namespace
}  // namespace xplinear
