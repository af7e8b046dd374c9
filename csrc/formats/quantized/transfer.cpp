// Rows into and out of the layout, a piece at a time.
#include <iterator>
#include <utility>

#include "formats/quantized/piece.hpp"
#include "runtime/dispatch.hpp"
#include "runtime/pool.hpp"

namespace xplinear {
namespace {

// The most that a chunk of one row takes in any format: Q8_0's.
constexpr Index kMostRawBytes = 272;
constexpr Index kBytesForAThread = 16 << 10;

template <bool Packing, int Bits>
void move_levels(Piece& piece, char* words, Index inputs) {
  using U = Unit<Bits>;
  constexpr int fields = std::size(U::fields);
  for (Index k = 0; k < inputs; k += 4 * U::quads, words += U::words * kWordRowBytes) {
    std::uint8_t unit[U::words][4] = {}, quads[U::quads][4] = {};
    if constexpr (Packing) std::memcpy(quads, piece.levels + k, sizeof quads);
    XPLINEAR_UNROLL
    for (int i = 0; i < U::words * !Packing; ++i)
      std::memcpy(unit[i], words + i * kWordRowBytes, 4);
    XPLINEAR_UNROLL
    for (int i = 0; i < fields; ++i) {
      const Field& field = U::fields[i];
      move_bits<Packing, 4>(quads[field.quad], field.to, unit[field.word], field.from, field.bits);
    }
    XPLINEAR_UNROLL
    for (int i = 0; i < U::words * Packing; ++i) std::memcpy(words + i * kWordRowBytes, unit[i], 4);
    if constexpr (!Packing) std::memcpy(piece.levels + k, quads, sizeof quads);
  }
}

template <bool Packing>
void move_nibbles(Piece& piece, char* words, Index inputs) {
  std::uint8_t pairs[kChunk / 2] = {};
  if constexpr (Packing)
    for (Index i = 0; i < kChunk / 2; ++i)
      pairs[i] = piece.levels[2 * i] | piece.levels[2 * i + 1] << 4;
  for (Index word = 0; word < inputs / 8; ++word)
    move_bytes<Packing>(pairs + 4 * word, words + word * kWordRowBytes, 4);
  if constexpr (!Packing)
    for (Index i = 0; i < kChunk / 2; ++i)
      piece.levels[2 * i] = pairs[i] & 15, piece.levels[2 * i + 1] = pairs[i] >> 4;
}

template <bool Packing>
void move_piece(const Quantization& q, Piece& piece, char* chunk, Index column, Index inputs) {
  for (int i = 0; i <= q.has_offsets; ++i) {
    if (q.scaling == Scaling::nested)
      move_bytes<Packing>(piece.outer[i], chunk + 2 * (i * kBand + column), 2);
    with_constant<1, 2, 4>(static_cast<int>(factor_bytes(q.scaling)), [&](auto size) {
      char* item = chunk + outer_bytes(q) + size * (i * kBand + column);
      const Index spans = spans_in(q, inputs), stride = span_bytes(q);
      for (Index span = 0; span < spans; ++span)
        move_bytes<Packing>(piece.factors[i] + size * span, item + span * stride, size);
    });
  }
  char* words = chunk + header_bytes(q, inputs) + 4 * column;
  if (q.coding == Coding::nibbles)
    return move_nibbles<Packing>(piece, words, whole_blocks(q, inputs));
  with_constant<4, 5, 6, 8>(bits_of(q.coding), [&](auto bits) {
    move_levels<Packing, bits>(piece, words, whole_blocks(q, inputs));
  });
}

template <bool Packing>
void move_row_piece(const Quantization& q, Piece& piece, char* chunk, Index inputs) {
  const Index factors = spans_in(q, inputs) * factor_bytes(q.scaling);
  for (int i = 0; i <= q.has_offsets; ++i) {
    if (q.scaling == Scaling::nested) move_bytes<Packing>(piece.outer[i], chunk + 2 * i, 2);
    move_bytes<Packing>(piece.factors[i], chunk + outer_bytes(q) / kBand + i * factors, factors);
  }
  auto* stored = reinterpret_cast<std::uint8_t*>(chunk + row_header_bytes(q, inputs));
  const Index padded = whole_blocks(q, inputs), half = padded / 2;
  std::uint8_t* levels = piece.levels;
  if (bits_of(q.coding) > 4) {
    for (Index i = 0; i < padded; ++i)
      (Packing ? stored : levels)[i] = (Packing ? levels : stored)[i] ^ 128;
  } else if constexpr (Packing) {
    for (Index i = 0; i < half; ++i) stored[i] = levels[i] | levels[half + i] << 4;
  } else {
    for (Index i = 0; i < half; ++i) levels[i] = stored[i] & 15, levels[half + i] = stored[i] >> 4;
  }
}

template <bool Packing>
struct Mover {
  const QuantizedFormat& format;
  const Transfer& transfer;

  // Scales and offsets of the affine formats, which the layout repeats for each span of a group.
  void move_factors(Piece& piece, Index row, Index k, Index inputs) const {
    const Quantization& q = format.layout;
    Index group = k / format.group, group_end = (group + 1) * format.group;
    for (Index at = 0, span = 0; at < inputs; at += q.span, ++span) {
      if (k + at >= group_end) ++group, group_end += format.group;
      for (int i = 0; i <= q.has_offsets; ++i) {
        const PartRows& part = transfer.parts[1 + i];
        move_bytes<Packing>(part.data + row * part.row_stride + group * part.item_stride,
                            piece.factors[i] + 4 * span, 4);
      }
    }
  }

  void move_chunk(Piece& piece, Index output, Index k, Index inputs) const {
    const Quantization& q = format.layout;
    if (lies_in_rows(transfer.m))
      move_row_piece<Packing>(q, piece,
                              transfer.packed + row_chunk_offset(q, transfer.n, output, k), inputs);
    else
      move_piece<Packing>(q, piece, transfer.packed + chunk_offset(q, transfer.n, output, k),
                          output % kBand, inputs);
  }

  void move_band(Index band) const {
    const QuantizedKind& kind = *format.kind;
    const PartRows& values = transfer.parts[0];
    const Index first = larger(band * kBand, transfer.first_row);
    const Index end = smaller((band + 1) * kBand, transfer.first_row + transfer.rows);
    for (Index k = 0; k < transfer.n; k += kChunk) {
      const Index inputs = smaller(kChunk, transfer.n - k);
      const Index blocks = ceil_div(inputs, kind.block_inputs), bytes = blocks * kind.block_bytes;
      const Index skipped = k / kind.block_inputs * kind.block_bytes;
      for (Index output = first; output < end; ++output) {
        const Index row = output - transfer.first_row;
        char* outside = values.data + row * values.row_stride + skipped * values.item_stride;
        std::uint8_t copy[kMostRawBytes];
        auto* raw = values.item_stride == 1 ? reinterpret_cast<std::uint8_t*>(outside) : copy;
        // A band's rows are too many streams for the CPU to follow.
        for (Index line = 0; line < bytes; line += kCacheLine)
          __builtin_prefetch(reinterpret_cast<void*>(std::uintptr_t(outside) + bytes + line));
        Piece piece{};
        if constexpr (Packing) {
          for (Index i = 0; raw == copy && i < bytes; ++i)
            copy[i] = outside[i * values.item_stride];
          kind.pack(raw, blocks, piece);
          if (has_part_of_scales(kind)) move_factors(piece, row, k, inputs);
          move_chunk(piece, output, k, inputs);
        } else {
          move_chunk(piece, output, k, inputs);
          if (has_part_of_scales(kind)) move_factors(piece, row, k, inputs);
          std::memset(raw, 0, bytes);
          kind.unpack(raw, blocks, piece);
        }
      }
    }
  }

  Status run(const Control& control) const {
    if (transfer.rows == 0) return Status::done;
    const Index bands =
        ceil_div(transfer.first_row + transfer.rows, kBand) - transfer.first_row / kBand;
    const Index bytes = bands * band_bytes(format.layout, transfer.n);
    const auto perform = [](const void* plan, Index task, Worker&) {
      const Mover& mover = *static_cast<const Mover*>(plan);
      mover.move_band(mover.transfer.first_row / kBand + task);
    };
    return execute({bands, clamped(bytes / kBytesForAThread, 1, control.threads), 0,
                    bytes > 1 << 24, false, perform, this},
                   control);
  }
};

}  // namespace

Status pack_quantized(const QuantizedFormat& format, const Transfer& transfer,
                      const Control& control) {
  return Mover<true>{format, transfer}.run(control);
}

Status unpack_quantized(const QuantizedFormat& format, const Transfer& transfer,
                        const Control& control) {
  return Mover<false>{format, transfer}.run(control);
}

}  // namespace xplinear
