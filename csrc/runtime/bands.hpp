// The one layout into which every quantized format is packed. A weight is
//
//   scale · (level - zero) + offset
//
// with an unsigned level. Outputs lie in bands of kBand, the last padded, and a band is a run of
// chunks of kChunk inputs, so that it is read as one stream. A chunk has a header with its scales
// and offsets, and then its levels as rows of 32-bit words, one word for each output. The words
// yield quads: the levels of four consecutive inputs, a byte each, as integer dot products want.
#pragma once

#include "runtime/packing.hpp"

namespace xplinear {

constexpr Index kBand = 32, kChunk = 256;
constexpr Index kWordRowBytes = 4 * kBand;
// Scales change only after a multiple of kStep inputs. Levels are padded to whole blocks.
constexpr Index kStep = 16, kBlock = 32;
// The inputs that a rotated format mixes, which are then its block.
constexpr Index kRotated = 64;

// How levels lie in words. Those of the small codings stay below 64. A byte of `nibbles` holds two
// consecutive inputs, which suits float tiles, so its quads are 8 inputs' even and odd ones.
enum class Coding : std::uint8_t { nibbles, fives, sixes, small_table, small_bytes, table, bytes };

static constexpr bool is_small(Coding coding) { return coding < Coding::table; }
static constexpr bool has_table(Coding coding) {
  return coding == Coding::small_table || coding == Coding::table;
}
static constexpr int bits_of(Coding coding) {
  if (coding == Coding::nibbles || has_table(coding)) return 4;
  return coding == Coding::fives ? 5 : coding == Coding::sixes ? 6 : 8;
}

// In each byte, `bits` bits at `from` in a word are those at `to` in a quad.
struct Field {
  int quad, word, from, to, bits;
};

// The fewest inputs that fill whole words. Most quads are a word's low bits, and cost one mask.
template <int Bits>
struct Unit;
template <>
struct Unit<4> {
  static constexpr int quads = 4, words = 2;
  static constexpr Field fields[] = {
      {0, 0, 0, 0, 4}, {1, 0, 4, 0, 4}, {2, 1, 0, 0, 4}, {3, 1, 4, 0, 4}};
};
template <>
struct Unit<5> {
  static constexpr int quads = 8, words = 5;
  static constexpr Field fields[] = {{0, 0, 0, 0, 5}, {1, 1, 0, 0, 5}, {2, 0, 5, 0, 3},
                                     {2, 1, 5, 3, 2}, {3, 2, 0, 0, 5}, {4, 3, 0, 0, 5},
                                     {5, 2, 5, 0, 3}, {5, 3, 5, 3, 2}, {6, 4, 0, 0, 5},
                                     {7, 4, 5, 0, 3}, {7, 1, 7, 3, 1}, {7, 3, 7, 4, 1}};
};
template <>
struct Unit<6> {
  static constexpr int quads = 4, words = 3;
  static constexpr Field fields[] = {{0, 0, 0, 0, 6}, {1, 1, 0, 0, 6}, {2, 2, 0, 0, 6},
                                     {3, 0, 6, 0, 2}, {3, 1, 6, 2, 2}, {3, 2, 6, 4, 2}};
};
template <>
struct Unit<8> {
  static constexpr int quads = 4, words = 4;
  static constexpr Field fields[] = {
      {0, 0, 0, 0, 8}, {1, 1, 0, 0, 8}, {2, 2, 0, 0, 8}, {3, 3, 0, 0, 8}};
};

// The low `bits` bits of each of four bytes.
static constexpr std::uint32_t byte_mask(int bits) { return ((1u << bits) - 1) * 0x01010101u; }

// How a header holds scales and offsets. Nested ones are an int8 times the chunk's own float16,
// which is negated for offsets. An exponent is a byte e that stands for 2^(e - 128).
enum class Scaling : std::uint8_t { half, single, exponent, nested };

struct Quantization {
  Coding coding;
  Scaling scaling;
  Index span;  // the inputs that share a stored scale: a power of two from kStep to kChunk
  int zero;
  bool has_offsets;
  const std::uint8_t* table;  // the 16 levels that nibbles stand for
  bool is_rotated = false;    // whether the weights are those above after `rotate_back`
};

static constexpr Index whole_blocks(const Quantization& q, Index inputs) {
  return (inputs + (q.is_rotated ? kRotated : kBlock) - 1) & -(q.is_rotated ? kRotated : kBlock);
}

// A header is rows with an item for each output: any float16 of the whole chunk, then each span's
// scales, each followed by its offsets if there are any.
static constexpr Index factor_bytes(Scaling scaling) {
  return scaling == Scaling::single ? 4 : scaling == Scaling::half ? 2 : 1;
}
static constexpr Index outer_bytes(const Quantization& q) {
  return q.scaling == Scaling::nested ? 2 * kBand << q.has_offsets : 0;
}
static constexpr Index span_bytes(const Quantization& q) {
  return factor_bytes(q.scaling) * kBand << q.has_offsets;
}
static constexpr Index spans_in(const Quantization& q, Index inputs) {
  return (round_up(inputs, kBlock) + q.span - 1) >> __builtin_ctzll(q.span);
}
static constexpr Index header_bytes(const Quantization& q, Index inputs) {
  return round_up(outer_bytes(q) + spans_in(q, inputs) * span_bytes(q), kCacheLine);
}
static constexpr Index level_bytes(Coding coding, Index inputs) {
  return inputs * bits_of(coding) * (kBand / 8);
}
static constexpr Index chunk_bytes(const Quantization& q, Index inputs) {
  return header_bytes(q, inputs) + level_bytes(q.coding, whole_blocks(q, inputs));
}
static constexpr Index band_bytes(const Quantization& q, Index n) {
  return n / kChunk * chunk_bytes(q, kChunk) + (n % kChunk ? chunk_bytes(q, n % kChunk) : 0);
}

// So few outputs would leave most of a band empty, and lie row by row instead. A row's chunk has
// any float16 of the whole chunk, its scales, its offsets, and then its levels: bytes less 128, or
// nibbles with the first half of the inputs in the low ones.
static constexpr bool lies_in_rows(Index m) { return m <= kBand / 2; }
static constexpr Index row_header_bytes(const Quantization& q, Index inputs) {
  return (outer_bytes(q) + spans_in(q, inputs) * span_bytes(q)) / kBand;
}
static constexpr Index row_chunk_bytes(const Quantization& q, Index inputs) {
  return row_header_bytes(q, inputs) + (whole_blocks(q, inputs) >> (bits_of(q.coding) == 4));
}
static constexpr Index row_chunk_offset(const Quantization& q, Index n, Index output, Index k) {
  const Index whole = row_chunk_bytes(q, kChunk);
  return output * (n / kChunk * whole + (n % kChunk ? row_chunk_bytes(q, n % kChunk) : 0)) +
         k / kChunk * whole;
}

// Tiles may load words from a few bytes further on.
static constexpr Index packed_bytes(const Quantization& q, Index m, Index n) {
  if (lies_in_rows(m)) return round_up(row_chunk_offset(q, n, m, 0), kCacheLine) + kCacheLine;
  return ceil_div(m, kBand) * band_bytes(q, n) + kCacheLine;
}

// Bytes to the chunk that holds input k of an output.
static constexpr Index chunk_offset(const Quantization& q, Index n, Index output, Index k) {
  return output / kBand * band_bytes(q, n) + k / kChunk * chunk_bytes(q, kChunk);
}

}  // namespace xplinear
