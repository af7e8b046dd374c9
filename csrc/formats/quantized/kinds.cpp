// Where each format keeps its bits. `move` takes block number `b` of a chunk into a piece, or back.
#include "formats/quantized/piece.hpp"

namespace xplinear {
namespace {

using Byte = std::uint8_t;

// 2 · Bytes levels: the low nibbles, then the high ones.
template <bool In, int Bytes>
XPLINEAR_INLINE void move_nibbles(Byte* raw, Byte* levels) {
  move_bits<In, Bytes>(raw, 0, levels, 0, 4);
  move_bits<In, Bytes>(raw, 4, levels + Bytes, 0, 4);
}

// Bytes that the piece holds with `shift` added, modulo 256. `move` moves the caller's.
template <bool In, int Count, class Move>
XPLINEAR_INLINE void move_shifted(Byte* held, int shift, Move move) {
  for (int i = 0; !In && i < Count; ++i) held[i] -= shift;
  move();
  for (int i = 0; In && i < Count; ++i) held[i] += shift;
}

// The fifth bits of 32 levels, eight to a byte.
template <bool In>
XPLINEAR_INLINE void move_fifth_bits(Byte* raw, Byte* levels) {
  constexpr std::uint64_t ones = 0x0101010101010101;
  XPLINEAR_UNROLL
  for (int i = 0; i < 4; ++i) {
    const auto eight = read<std::uint64_t>(levels + 8 * i);
    if constexpr (In) {
      const std::uint64_t spread = (raw[i] * ones & 0x8040201008040201) + 0x7f * ones;
      write(levels + 8 * i, eight | (spread >> 3 & 0x10 * ones));
    } else {
      raw[i] = (eight >> 4 & ones) * 0x0102040810204080 >> 56;
    }
  }
}

// Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL and MXFP4.
template <int Bits, int ScaleBytes, bool HasOffsets>
struct Simple {
  static constexpr Index inputs = 32, bytes = (ScaleBytes << HasOffsets) + 4 * Bits;
  template <bool In>
  static XPLINEAR_INLINE void move(Byte* raw, Index b, Piece& piece) {
    for (int i = 0; i <= HasOffsets; ++i)
      move_bytes<In>(raw + i * ScaleBytes, piece.factors[i] + b * ScaleBytes, ScaleBytes);
    move_nibbles<In, 16>(raw + bytes - 16, piece.levels + 32 * b);
    if constexpr (Bits == 5) move_fifth_bits<In>(raw + bytes - 20, piece.levels + 32 * b);
  }
};

struct Q8 {
  static constexpr Index inputs = 32, bytes = 34;
  template <bool In>
  static XPLINEAR_INLINE void move(Byte* raw, Index b, Piece& piece) {
    Byte* levels = piece.levels + 32 * b;
    move_bytes<In>(raw, piece.factors[0] + 2 * b, 2);
    move_shifted<In, 32>(levels, 128, [&] { move_bytes<In>(raw + 2, levels, 32); });
  }
};

// Two bits of each of 256 levels, from 64 bytes.
template <bool In>
XPLINEAR_INLINE void move_bit_pairs(Byte* raw, Byte* levels, int to) {
  XPLINEAR_UNROLL
  for (int i = 0; i < 8; ++i)
    move_bits<In, 32>(raw + i / 4 * 32, i % 4 * 2, levels + 32 * i, to, 2);
}

// One bit of each of 256 levels, from 32 bytes.
template <bool In>
XPLINEAR_INLINE void move_single_bits(Byte* raw, Byte* levels, int to) {
  XPLINEAR_UNROLL
  for (int i = 0; i < 8; ++i) move_bits<In, 32>(raw, i, levels + 32 * i, to, 1);
}

struct Q2K {
  static constexpr Index inputs = 256, bytes = 84;
  template <bool In>
  static XPLINEAR_INLINE void move(Byte* raw, Index, Piece& piece) {
    for (int i = 0; i < 2; ++i) move_bits<In, 16>(raw, 4 * i, piece.factors[i], 0, 4);
    move_bit_pairs<In>(raw + 16, piece.levels, 0);
    move_bytes<In>(raw + 80, piece.outer, 4);
  }
};

struct Q3K {
  static constexpr Index inputs = 256, bytes = 110;
  template <bool In>
  static XPLINEAR_INLINE void move(Byte* raw, Index, Piece& piece) {
    Byte* scales = piece.factors[0];
    move_single_bits<In>(raw, piece.levels, 2);
    move_bit_pairs<In>(raw + 32, piece.levels, 0);
    move_shifted<In, 16>(scales, -32, [&] {
      for (int i = 0; i < 4; ++i) {
        move_bits<In, 4>(raw + 96 + i % 2 * 4, i / 2 * 4, scales + 4 * i, 0, 4);
        move_bits<In, 4>(raw + 104, 2 * i, scales + 4 * i, 4, 2);
      }
    });
    move_bytes<In>(raw + 108, piece.outer, 2);
  }
};

// Q4_K and Q5_K.
template <int Bits>
struct QK {
  static constexpr Index inputs = 256, bytes = 16 + 32 * Bits;
  template <bool In>
  static XPLINEAR_INLINE void move(Byte* raw, Index, Piece& piece) {
    move_bytes<In>(raw, piece.outer, 4);
    for (int i = 0; i < 2; ++i) {
      move_bits<In, 4>(raw + 4 + 4 * i, 0, piece.factors[i], 0, 6);
      move_bits<In, 4>(raw + 4 + 4 * i, 6, piece.factors[i] + 4, 4, 2);
      move_bits<In, 4>(raw + 12, 4 * i, piece.factors[i] + 4, 0, 4);
    }
    for (int i = 0; i < 4; ++i)
      move_nibbles<In, 32>(raw + bytes - 128 + 32 * i, piece.levels + 64 * i);
    if constexpr (Bits == 5) move_single_bits<In>(raw + 16, piece.levels, 4);
  }
};

struct Q6K {
  static constexpr Index inputs = 256, bytes = 210;
  template <bool In>
  static XPLINEAR_INLINE void move(Byte* raw, Index, Piece& piece) {
    for (int i = 0; i < 2; ++i) move_nibbles<In, 64>(raw + 64 * i, piece.levels + 128 * i);
    move_bit_pairs<In>(raw + 128, piece.levels, 4);
    move_bytes<In>(raw + 192, piece.factors[0], 16);
    move_bytes<In>(raw + 208, piece.outer, 2);
  }
};

struct IQ4XS {
  static constexpr Index inputs = 256, bytes = 136;
  template <bool In>
  static XPLINEAR_INLINE void move(Byte* raw, Index, Piece& piece) {
    Byte* scales = piece.factors[0];
    move_bytes<In>(raw, piece.outer, 2);
    move_shifted<In, 8>(scales, -32, [&] {
      for (int i = 0; i < 8; ++i) {
        move_bits<In, 1>(raw + 2 + i / 4, i % 4 * 2, scales + i, 4, 2);
        move_bits<In, 1>(raw + 4 + i / 2, i % 2 * 4, scales + i, 0, 4);
      }
    });
    for (int i = 0; i < 8; ++i) move_nibbles<In, 16>(raw + 8 + 16 * i, piece.levels + 32 * i);
  }
};

struct Affine4 {
  static constexpr Index inputs = 2, bytes = 1;
  template <bool In>
  static XPLINEAR_INLINE void move(Byte* raw, Index b, Piece& piece) {
    Byte* levels = piece.levels + 2 * b;
    if constexpr (In)
      levels[0] = *raw & 15, levels[1] = *raw >> 4;
    else
      *raw = levels[0] | levels[1] << 4;
  }
};

struct Affine8 {
  static constexpr Index inputs = 1, bytes = 1;
  template <bool In>
  static XPLINEAR_INLINE void move(Byte* raw, Index b, Piece& piece) {
    (In ? piece.levels[b] : *raw) = (In ? *raw : piece.levels[b]) ^ 0x80;
  }
};

struct Rotated {
  static constexpr Index inputs = kRotated, bytes = kRotated;
  template <bool In>
  static XPLINEAR_INLINE void move(Byte* raw, Index b, Piece& piece) {
    for (Index i = 0; i < inputs; ++i) Affine8::move<In>(raw + i, b * inputs + i, piece);
  }
};

template <class Block, bool In>
void move_blocks(Byte* __restrict raw, Index count, Piece& __restrict piece) {
  for (Index b = 0; b < count; ++b) Block::template move<In>(raw + b * Block::bytes, b, piece);
}

template <class Block>
constexpr QuantizedKind kind(const char* name, Coding coding, Scaling scaling, Index span, int zero,
                             bool has_offsets, const Byte* table = nullptr) {
  return {name,
          {coding, scaling, span, zero, has_offsets, table, std::is_same_v<Block, Rotated>},
          Block::inputs,
          Block::bytes,
          move_blocks<Block, true>,
          move_blocks<Block, false>};
}

// IQ4's levels plus 128, and twice MXFP4's plus 12.
constexpr Byte kNonlinear[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                 129, 141, 153, 166, 181, 197, 217, 241};
constexpr Byte kFloat4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
constexpr Byte kIdentity[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// No sum of 32 products with such a zero overflows.
constexpr Index kMostZero = 1 << 16;

}  // namespace

const QuantizedKind kQuantizedKinds[] = {
    kind<Q8>("q8_0", Coding::bytes, Scaling::half, 32, 128, false),
    kind<Simple<4, 2, false>>("q4_0", Coding::nibbles, Scaling::half, 32, 8, false),
    kind<Simple<4, 2, true>>("q4_1", Coding::nibbles, Scaling::half, 32, 0, true),
    kind<Simple<5, 2, false>>("q5_0", Coding::fives, Scaling::half, 32, 16, false),
    kind<Simple<5, 2, true>>("q5_1", Coding::fives, Scaling::half, 32, 0, true),
    kind<Q2K>("q2_k", Coding::nibbles, Scaling::nested, 16, 0, true),
    kind<Q3K>("q3_k", Coding::nibbles, Scaling::nested, 16, 4, false),
    kind<QK<4>>("q4_k", Coding::nibbles, Scaling::nested, 32, 0, true),
    kind<QK<5>>("q5_k", Coding::fives, Scaling::nested, 32, 0, true),
    kind<Q6K>("q6_k", Coding::sixes, Scaling::nested, 16, 32, false),
    kind<Simple<4, 2, false>>("iq4_nl", Coding::table, Scaling::half, 32, 128, false, kNonlinear),
    kind<IQ4XS>("iq4_xs", Coding::table, Scaling::nested, 32, 128, false, kNonlinear),
    kind<Simple<4, 1, false>>("mxfp4", Coding::small_table, Scaling::exponent, 32, 12, false,
                              kFloat4),
    kind<Affine4>("affine4", Coding::nibbles, Scaling::single, kChunk, 0, false),
    kind<Affine8>("affine8", Coding::bytes, Scaling::single, kChunk, 128, false),
    kind<Rotated>("int8_rotated", Coding::bytes, Scaling::single, kChunk, 128, false),
};

bool resolve(const QuantizedKind& kind, const AffineParameters& given, Index n,
             QuantizedFormat& format) {
  format = {&kind, kind.layout,
            kind.layout.is_rotated ? kChunk : smaller(given.group, larger(n, 1))};
  // The layout pads rows only to its own blocks, so it could not keep the rest of a longer one.
  if (kind.block_inputs > whole_blocks(kind.layout, 1) && n % kind.block_inputs) return false;
  if (!is_affine(kind)) return !given.group && !given.zero && !given.has_offsets;
  if (given.group < 1 || (given.group < n && given.group % kStep) || given.zero < -kMostZero ||
      given.zero > kMostZero || (given.has_offsets != 0 && given.has_offsets != 1))
    return false;
  Quantization& layout = format.layout;
  if (given.group < n) layout.span = smaller(given.group & -given.group, kChunk);
  layout.zero += static_cast<int>(given.zero);
  layout.has_offsets = given.has_offsets;
  // Small codings are summed in 16 bits, which needs the zero among the levels.
  if (layout.coding == Coding::nibbles && (layout.zero < 0 || layout.zero > 15))
    layout.coding = Coding::table, layout.table = kIdentity;
  return true;
}

}  // namespace xplinear
