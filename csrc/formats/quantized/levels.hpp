// Levels from their words: as quads for integer tiles, widened to bytes, or one by one as floats.
#pragma once

#include "isa/simd.hpp"
#include "runtime/bands.hpp"
#include "runtime/dispatch.hpp"

namespace xplinear {
namespace {

using I32 = Vec<std::int32_t>;

template <class Body, int... I>
XPLINEAR_INLINE void unrolled(Body body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}

// Calls `body` with types whose values are 0 to Count - 1.
template <int Count, class Body>
XPLINEAR_INLINE void unrolled(Body body) {
  unrolled(body, std::make_integer_sequence<int, Count>{});
}

template <Coding C>
using UnitOf = Unit<bits_of(C)>;

template <Coding C>
XPLINEAR_INLINE U32 load_table(const Quantization& q) {
  if constexpr (has_table(C)) return repeat_table(q.table);
  return U32{};
}

// The part of quad Q in the unit's fields from number F on.
template <class U, int Q, std::size_t F = 0>
XPLINEAR_INLINE U32 join_fields(const char* words) {
  if constexpr (F == std::extent_v<decltype(U::fields)>) {
    return U32{};
  } else if constexpr (constexpr Field field = U::fields[F]; field.quad != Q) {
    return join_fields<U, Q, F + 1>(words);
  } else {
    const U32 word = read<U32>(words + field.word * kWordRowBytes);
    return (word >> (field.from - field.to) & byte_mask(field.bits) << field.to) |
           join_fields<U, Q, F + 1>(words);
  }
}

// For a vector of outputs, whose first word in the unit is at `words`.
template <Coding C, int Q>
XPLINEAR_INLINE U32 load_quad(const char* words, U32 table) {
  const U32 quad = join_fields<UnitOf<C>, Q>(words);
  if constexpr (has_table(C)) return look_up(table, quad);
  return quad;
}

// A chunk's levels as bytes. Most tiles read only these, so that few need to be compiled.
struct WideLevels {
  alignas(64) char before[64], words[kChunk * kBand], after[64];  // loads may stray a few bytes
};

// Those of `inputs` inputs in whole blocks: the words themselves, if they are bytes already.
XPLINEAR_ONE_COPY const char* widen_levels(const Quantization& q, const char* __restrict words,
                                           Index inputs, WideLevels& __restrict wide) {
  if (q.coding == Coding::bytes) return words;
  const Coding coding = has_table(q.coding) ? Coding::table : q.coding;
  with_constant<Coding::nibbles, Coding::fives, Coding::sixes, Coding::table>(coding, [&](auto c) {
    constexpr Coding C = c;
    using U = UnitOf<C>;
    const U32 table = load_table<C>(q);
    char* to = wide.words;
    for (Index k = 0; k < inputs; k += 4 * U::quads) {
      _Pragma("GCC unroll 2") for (int i = 0; i < kWordRowBytes; i += kVectorBytes) {
        U32 quads[U::quads];
        unrolled<U::quads>([&](auto j) { quads[j] = load_quad<C, j>(words + i, table); });
        unrolled<U::quads>([&](auto j) { write(to + j * kWordRowBytes + i, quads[j]); });
      }
      words += U::words * kWordRowBytes, to += U::quads * kWordRowBytes;
    }
  });
  return wide.words;
}

// Levels that are nibbles or bytes become floats without a conversion. In a word whose exponent
// bits are all set, one mask picks a level together with the exponent at which it counts in ones.
// That gives the level plus a power of two. Inputs are taken in pairs. The higher they lie in the
// word's fraction, the smaller that power; if it `IsShort`, the excess has at most 13 bits.
template <int Bits, bool IsShort = false>
struct FloatLevels {
  static constexpr int bit(int second) { return (Bits == 4 ? 8 : IsShort ? 7 : 0) + second * Bits; }

  // What `raised` exceeds level - zero by.
  static XPLINEAR_INLINE F32 excess(int second, int zero) {
    return splat(static_cast<float>((1 << (23 - bit(second))) + zero));
  }

  // For inputs 2 · pair and 2 · pair + 1, counted from the word at `words`.
  static XPLINEAR_INLINE U32 source(const char* words, int pair) {
    const int first = 2 * pair * Bits, shift = first % 32 - bit(0);
    words += first / 32 * kWordRowBytes;
    // An unaligned load spares a shift, but AVX-512's would always cross a cache line.
    constexpr bool is_unaligned = kVectorBytes < 64 && bit(0) % 8 == 0;
    U32 word = read<U32>(words + (is_unaligned ? shift / 8 : 0));
    if (!is_unaligned) word = shift < 0 ? word << -shift : word >> shift;
    // Or the compiler sets the exponent after each mask, which is free only with AVX-512.
    return kVectorBytes < 64 ? in_register(word | 0x7f800000) : word | 0x7f800000;
  }

  static XPLINEAR_INLINE F32 raised(U32 source, int second) {
    return (F32)(source & ((150u - bit(second)) << 23 | ((1u << Bits) - 1) << bit(second)));
  }
};

// The same for bytes, by a conversion. With AVX-512 that takes fewer instructions, and the excess
// is only the zero.
struct ConvertedLevels {
  struct Source {
    U32 word;
    int pair;
  };

  static XPLINEAR_INLINE F32 excess(int, int zero) { return splat(static_cast<float>(zero)); }

  static XPLINEAR_INLINE Source source(const char* words, int pair) {
    return {read<U32>(words), pair};
  }

  static XPLINEAR_INLINE F32 raised(Source source, int second) {
    const int byte = 2 * source.pair + second;
    constexpr std::uint32_t kFirstBytes[] = {0x80808000, 0x80808004, 0x80808008, 0x8080800c};
    const U32 picks = repeat_table(kFirstBytes) + byte;  // that byte of each word, under zeros
    const U32 level = byte == 0   ? source.word & 255
                      : byte == 3 ? source.word >> 24
                                  : look_up(source.word, picks);
    return __builtin_convertvector((I32)level, F32);
  }
};

}  // namespace
}  // namespace xplinear
