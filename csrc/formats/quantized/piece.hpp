// What the packing code shares. It is compiled once, with the 16-byte vectors of every CPU.
#pragma once

#include <type_traits>

#include "formats/quantized/kinds.hpp"
#include "isa/bytes.hpp"

namespace xplinear {

// One output's share of a chunk, between the caller's format and the layout.
struct Piece {
  std::uint8_t levels[kChunk];
  std::uint8_t outer[2][2];                     // the chunk's own scale and offset
  std::uint8_t factors[2][4 * kChunk / kStep];  // the spans' scales, and their offsets
};

namespace {

// One description of where bits lie serves both directions, which makes them inverses. The
// destination starts as zeros. In each of `Bytes` bytes, `bits` bits at `from` in the source are
// those at `to` in the target; if not `Forward`, they move the other way.
template <bool Forward, int Bytes>
XPLINEAR_INLINE void move_bits(std::uint8_t* source, int from, std::uint8_t* target, int to,
                               int bits) {
  if constexpr (!Forward) {
    move_bits<true, Bytes>(target, to, source, from, bits);
  } else {
    using Word = std::conditional_t<Bytes % 16 == 0, Vector<std::uint32_t, 16>,
                                    std::conditional_t<Bytes == 4, std::uint32_t, std::uint8_t>>;
    XPLINEAR_UNROLL
    for (int i = 0; i < Bytes; i += sizeof(Word)) {
      const auto moved = (read<Word>(source + i) >> from & byte_mask(bits)) << to;
      write(target + i, static_cast<Word>(read<Word>(target + i) | moved));
    }
  }
}

template <bool Forward>
XPLINEAR_INLINE void move_bytes(void* source, void* target, Index bytes) {
  std::memcpy(Forward ? target : source, Forward ? source : target, bytes);
}

}  // namespace
}  // namespace xplinear
