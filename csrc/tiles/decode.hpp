// Blocks of packed weights in any format, decoded into scratch memory.
#pragma once

#include "formats/expand.hpp"
#include "formats/quantized/expand.hpp"
#include "formats/quantized/rows.hpp"
#include "formats/table.hpp"
#include "tiles/balance.hpp"
#include "tiles/gather.hpp"

namespace xplinear {
namespace {

// Rows beyond a block's depth that `decode_block` may overwrite.
constexpr Index kDecodingSlack = kRotated;
// What a block's first output is a multiple of, on every instruction set.
constexpr Index kDecodingUnit = 16;

// As `decode_rows`, for weights that lie in rows.
template <class T>
XPLINEAR_ONE_COPY void decode_from_rows(const PackedMatrix& w, Index first, Index rows, Index k,
                                        Index depth, T* to, Index stride) {
  const Quantization& q = *w.quantization;
  const Index chunk_bytes = row_chunk_bytes(q, kChunk);
  alignas(64) float partial[kChunk];
  for (Index row = 0; row < rows; ++row, to += stride) {
    const char* chunk = w.data + row_chunk_offset(q, w.n, first + row, k);
    for (Index at = k, count; at < k + depth; at += count, chunk += chunk_bytes) {
      const Index skipped = at % kChunk, start = at - skipped,
                  inputs = smaller(kChunk, w.n - start);
      count = smaller(kChunk - skipped, k + depth - at);
      float* floats =
          sizeof(T) == 4 && count == kChunk ? reinterpret_cast<float*>(to + at - k) : partial;
      expand_row_chunk(q, chunk, inputs, floats);
      if (w.balance) Balance(w.balance, w.n).apply_to_row(start, inputs, floats);
      if (floats == partial)
        gather({reinterpret_cast<char*>(partial + skipped), Type::f32, 0, 4}, 1, count, to + at - k,
               0);
    }
  }
}

// Writes a row for each of `depth` inputs from k on, where k is a multiple of kRotated. A row holds
// `width` outputs from `first` on, all in one panel, and is rounded up to whole vectors.
template <class T>
XPLINEAR_ONE_COPY void decode_block(const PackedMatrix& w, Index first, Index width, Index k,
                                    Index depth, T* to) {
  const Index stride = round_up(width, kLanes<T>);
  if (w.quantization && lies_in_rows(w.m)) {
    alignas(64) T rows[kBand / 2][kChunk];
    for (Index done = 0; done < depth; done += kChunk) {
      const Index count = smaller(kChunk, depth - done);
      decode_from_rows(w, first, width, k + done, count, rows[0], kChunk);
      gather({reinterpret_cast<char*>(rows), kTypeOf<T>, sizeof(T), sizeof rows[0]}, count, width,
             to + done * stride, stride);
    }
    return;
  }
  if (!w.quantization) {
    Formats::with(w.format, [&](auto format) {
      using Format = decltype(format);
      const Index column = first % kPanel;
      expand_panel<Format>(locate_panel<Format>(w.data, w.m, w.n, first - column, k), column, width,
                           depth, to);
    });
  } else if constexpr (sizeof(T) == 4) {
    expand_quantized(*w.quantization, w.data, w.n, first, width, k, depth, to, stride);
  } else {
    alignas(64) float singles[kRotated * kPanel];
    const Strided decoded{reinterpret_cast<char*>(singles), Type::f32, 4 * kPanel, 4};
    for (Index done = 0; done < depth; done += kRotated) {
      const Index rows = smaller(kRotated, depth - done);
      expand_quantized(*w.quantization, w.data, w.n, first, width, k + done, rows, singles, kPanel);
      gather(decoded, rows, width, to + done * stride, stride);
    }
  }
  if (w.balance) Balance(w.balance, w.n).apply_to_weights(k, depth, to, stride);
}

// The (outputs, inputs) of a panel from input k on, if it holds plain numbers.
template <Type Stored>
Strided plain_panel(Floats<Stored> format, const PackedMatrix& w, Index first, Index k) {
  const PanelCursor panel = locate_panel<decltype(format)>(w.data, w.m, w.n, first, k);
  return {panel.values, Stored, size_of(Stored), panel.width * size_of(Stored)};
}
template <class Format>
Strided plain_panel(Format, const PackedMatrix&, Index, Index) {
  return {};
}

// Writes rows of the matrix itself: `rows` outputs from `first` on, by `depth` inputs from k on.
template <class T>
XPLINEAR_ONE_COPY void decode_rows(const PackedMatrix& w, Index first, Index rows, Index k,
                                   Index depth, T* to, Index stride) {
  if (w.quantization && lies_in_rows(w.m))
    return decode_from_rows(w, first, rows, k, depth, to, stride);
  alignas(64) T block[kPanel * kPanel];
  for (Index output = first, next; output < first + rows; output = next) {
    const Index column = output % kPanel;
    next = smaller(output - column + kPanel, first + rows);
    T* target = to + (output - first) * stride;
    Strided plain{};
    if (!w.quantization && !w.balance)
      Formats::with(w.format, [&](auto f) { plain = plain_panel(f, w, output - column, k); });
    if (plain.data) {
      gather(plain.from(column, 0), next - output, depth, target, stride);
      continue;
    }
    const Index skipped = output % kDecodingUnit, width = next - output + skipped;
    const Index padded = round_up(width, kLanes<T>), step = kPanel / padded * kPanel;
    const Strided decoded{reinterpret_cast<char*>(block + skipped), kTypeOf<T>, sizeof(T),
                          padded * Index{sizeof(T)}};
    for (Index done = 0; done < depth; done += step) {
      const Index inputs = smaller(step, depth - done);
      decode_block(w, output - skipped, width, k + done, inputs, block);
      gather(decoded, next - output, inputs, target + done, stride);
    }
  }
}

}  // namespace
}  // namespace xplinear
