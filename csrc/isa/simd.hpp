// Vectors of any type, over the primitives of the instruction set being compiled. Its header has:
//
//   kVectorBytes, kRegisters   the vector registers
//   F32, F64, U32              vectors of that size
//   fma, accumulate            a · b + c, rounded once; sum += a · b in the sum's own register
//   load_f16, load_u16, load_i8, load_one_f16   loads that widen to 32 bits
//   store_f16, store_u16       stores that narrow, the first to nearest even
//   load_bytes, store_bytes    moves of a vector's first bytes that touch no memory beyond them
//   load_pieces                a vector from pieces of 16 bytes that lie a stride apart
//   in_register                keeps the compiler from loading a value again for each use
//   nonzero_bytes              a bit for each of 32 bytes in memory, set unless it is 0
//   kMultipliesPairs           whether it defines fma_pairs
//   store_i8                   a store of lanes that fit int8
//   repeat_table, look_up      a table of 16 bytes, and its entry for each byte of a vector
//   kDotsQuads                 whether it defines dot_quads; if not, dot_pairs and add_halves
//   kDotsSignedLevels          whether dot_quads takes its levels as signed, like its inputs
//   XPLINEAR_DOTS_LEVEL_PAIRS  if defined, dot_level_pairs adds each lane's two products of int16
//
// and these, which change the speed alone:
//
//   kOnePassRows   the rows that one tile carries across a whole panel, reading each weight once
//   kUnsplitRows   the most rows in all, from 6 to 8, that are better in one tile than in two
#pragma once

#include <type_traits>
#include <utility>

#include "isa/bytes.hpp"
#include XPLINEAR_ISA_HEADER

namespace xplinear {
namespace {

template <class T>
using Vec = Vector<T, kVectorBytes>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
constexpr Type kTypeOf = sizeof(T) == 4 ? Type::f32 : Type::f64;
// The unsigned integer as wide as T.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

template <class T>
XPLINEAR_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // subtracting 0 is exact for -0 too, so it compiles to nothing
}

// sum + the products of the two bfloat16 in each lane.
template <class V>
XPLINEAR_INLINE V fma_pairs(V a, V b, V sum);
template <class T>
constexpr bool kHasPairs = kMultipliesPairs && sizeof(T) == 4;

// sum += the four products of bytes in each lane.
template <class V>
XPLINEAR_INLINE void dot_quads(V& sum, V levels, V inputs);
// In each half of a lane, the saturated sum of its two products of bytes.
template <class V>
XPLINEAR_INLINE V dot_pairs(V levels, V inputs);
// The sum of each lane's two signed halves.
template <class V>
XPLINEAR_INLINE V add_halves(V v);

template <class T, Type Stored>
XPLINEAR_INLINE T load_one(const char* p) {
  if constexpr (Stored == Type::f32) return read<float>(p);
  if constexpr (Stored == Type::f64) return static_cast<T>(read<double>(p));
  if constexpr (Stored == Type::i8 || Stored == Type::boolean) return read<std::int8_t>(p);
  if constexpr (Stored == Type::bf16) {
    const std::uint32_t bits = std::uint32_t{read<std::uint16_t>(p)} << 16;
    return read<float>(&bits);
  }
  if constexpr (Stored == Type::f16) return load_one_f16(p);
}

// One vector of T from consecutive elements of another type.
template <class T, Type Stored = kTypeOf<T>>
XPLINEAR_INLINE Vec<T> load(const void* p) {
  constexpr bool single = sizeof(T) == 4;
  if constexpr (Stored == kTypeOf<T>) {
    return read<Vec<T>>(p);
  } else if constexpr (single && Stored == Type::f16) {
    return load_f16(p);
  } else if constexpr (single && Stored == Type::bf16) {
    return (F32)(load_u16(p) << 16);
  } else if constexpr (single && size_of(Stored) == 1) {
    return load_i8(p);
  } else {
    T lanes[kLanes<T>];
    for (int i = 0; i < kLanes<T>; ++i)
      lanes[i] = load_one<T, Stored>(static_cast<const char*>(p) + i * size_of(Stored));
    return read<Vec<T>>(lanes);
  }
}

// The same for fewer elements than lanes; the other lanes are 0.
template <class T, Type Stored = kTypeOf<T>>
XPLINEAR_INLINE Vec<T> load_first(const char* p, Index count) {
  if constexpr (size_of(Stored) <= Index{sizeof(T)}) {
    const F32 bytes = load_bytes(p, count * size_of(Stored));
    return load<T, Stored>(&bytes);
  } else {
    T lanes[kLanes<T>] = {};
    for (Index i = 0; i < count; ++i) lanes[i] = load_one<T, Stored>(p + i * size_of(Stored));
    return read<Vec<T>>(lanes);
  }
}

template <class T, Type Stored = kTypeOf<T>>
XPLINEAR_INLINE void store(void* p, Vec<T> v) {
  if constexpr (Stored == Type::f16) {
    store_f16(p, v);
  } else if constexpr (Stored == Type::bf16) {
    const U32 bits = (U32)v;
    const U32 nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    store_u16(p, v == v ? nearest_even : U32{} + 0x7fc0);
  } else {
    write(p, v);
  }
}

template <class T, Type Stored>
XPLINEAR_INLINE void store_first(void* p, Vec<T> v, Index count) {
  F32 bytes{};
  store<T, Stored>(&bytes, v);
  store_bytes(p, bytes, count * size_of(Stored));
}

// Of each pair of neighbouring runs of `Run` lanes: a's first (or second) run, then b's.
template <class T, int Run, bool Second, int... Lane>
XPLINEAR_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(
      a, b, (((Lane & Run) ? kLanes<T> + Lane - Run : Lane) + Second * Run)...);
#else
  return __builtin_shuffle(
      a, b, Vec<Bits<T>>{(((Lane & Run) ? kLanes<T> + Lane - Run : Lane) + Second * Run)...});
#endif
}

template <class T, int Run, bool Second>
XPLINEAR_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b) {
  return interleave<T, Run, Second>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

// Of `Side` vectors, each square of `Side` lanes.
template <class T, int Run = 1, int Side = kLanes<T>>
XPLINEAR_INLINE void transpose(Vec<T>* square) {
  XPLINEAR_UNROLL
  for (int i = 0; i < Side; ++i) {
    if (i & Run) continue;
    const Vec<T> a = square[i], b = square[i + Run];
    square[i] = interleave<T, Run, false>(a, b);
    square[i + Run] = interleave<T, Run, true>(a, b);
  }
  if constexpr (2 * Run < Side) transpose<T, 2 * Run, Side>(square);
}

// Sums each of `Count` vectors across its lanes. The totals end up in the array's first lanes.
template <class T, int Count, int Run = 1>
XPLINEAR_INLINE void sum_across(Vec<T>* vectors) {
  XPLINEAR_UNROLL
  for (int i = 0; i < Count; i += 2) {
    const Vec<T> a = vectors[i], b = vectors[i + 1 < Count ? i + 1 : i];
    vectors[i / 2] = interleave<T, Run, false>(a, b) + interleave<T, Run, true>(a, b);
  }
  if constexpr (2 * Run < kLanes<T>) sum_across<T, (Count + 1) / 2, 2 * Run>(vectors);
}

XPLINEAR_INLINE float sum_of_lanes(F32 v) {
  sum_across<float, 1>(&v);
  return v[0];
}

}  // namespace
}  // namespace xplinear
