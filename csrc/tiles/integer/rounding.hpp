// Rounding X to 8 bits, so that no sum of the instruction set can overflow.
#pragma once

#include <cfloat>

#include "formats/quantized/factors.hpp"
#include "runtime/integer_tiles.hpp"

namespace xplinear {
namespace {

// Without a dot product of quads, x86 adds two products into 16 bits, and saturates. So X is scaled
// until no two neighbours add up to more than 128 either, which costs a third of a bit: then even
// 8-bit levels cannot saturate, and smaller ones can stay in 16 bits for a whole group. Nibbles can
// do that anyway.
constexpr bool limits_pairs(Coding coding) { return !kDotsQuads && coding != Coding::nibbles; }
constexpr bool sums_in_16_bits(Coding coding) { return !kDotsQuads && is_small(coding); }
// Larger levels stay in 16 bits for two quads. That sum may wrap around, but adding -128 times its
// four inputs, their centre, makes it right, since their sizes are kept from adding up beyond 255.
constexpr bool centres_levels(Coding coding) { return !kDotsQuads && !is_small(coding); }
// Where dot products take signed levels, the large ones are read with 128 subtracted.
constexpr bool flips_levels(Coding coding) { return kDotsSignedLevels && !is_small(coding); }

XPLINEAR_INLINE I32 larger_of(I32 a, I32 b) { return a < b ? b : a; }

// Lane i of the result combines all the lanes of vectors[i].
template <int Count = kLanes<float>, int Run = 1, class Combine>
XPLINEAR_INLINE I32 combine_across(I32* vectors, Combine combine) {
  XPLINEAR_UNROLL
  for (int i = 0; i < Count; i += 2) {
    const F32 a = (F32)vectors[i], b = (F32)vectors[i + 1];
    vectors[i / 2] =
        combine((I32)interleave<float, Run, false>(a, b), (I32)interleave<float, Run, true>(a, b));
  }
  if constexpr (Count > 2) return combine_across<Count / 2, 2 * Run>(vectors, combine);
  return vectors[0];
}

// Each lane combined with the one at a distance of `Run`, within runs twice as long.
template <int Run = 1, class Combine>
XPLINEAR_INLINE I32 combine_pairs(I32 v, Combine combine) {
  return combine((I32)interleave<float, Run, false>((F32)v, (F32)v),
                 (I32)interleave<float, Run, true>((F32)v, (F32)v));
}

// For each lane, a scale under which its input fits the coding's limits; with a dot product of
// quads, 127 times that. As integers, these keep their order, and NaN is the largest.
XPLINEAR_INLINE I32 least_scales(Coding coding, F32 x) {
  constexpr auto magnitude = [](I32 v) { return v & 0x7fffffff; };
  constexpr auto add = [](I32 a, I32 b) { return (I32)((F32)a + (F32)b); };
  const I32 v = (I32)(kDotsQuads ? x : x * (1.0f / 127));
  I32 least = magnitude(v);
  if (limits_pairs(coding)) least = larger_of(least, magnitude(combine_pairs(v, add)));
  if constexpr (!kDotsQuads) {
    if (!centres_levels(coding)) return least;
    const I32 four = combine_pairs<4>(combine_pairs(magnitude(v), add), add);
    least = larger_of(least, (I32)((F32)four * (127.0f / 252)));
  }
  return least;
}

// A scale for each lane, from the largest of its inputs' `least_scales`.
struct Scales {
  F32 values;
  float inverses[kLanes<float>];

  XPLINEAR_INLINE explicit Scales(I32 peaks) {
    if (kDotsQuads) peaks = (I32)((F32)peaks * (1.0f / 127));
    const F32 divisors = (F32)larger_of(peaks, (I32)splat(FLT_MIN));
    // Zeros are common, and their scale must not make products subnormal, which is slow.
    values = peaks == 0 ? F32{} : peaks < 0x7f800000 ? divisors : splat(__builtin_nanf(""));
    write(inverses, 1.0f / divisors);
  }
};

// Stores the levels of x as bytes, and returns them.
XPLINEAR_INLINE U32 round_into(std::int8_t* to, F32 x, F32 inverse) {
  // Adding 1.5 · 2²³ leaves the nearest integer in the low bits.
  const U32 levels = (U32)fma(x, inverse, splat(0x1.8p23f)) - (U32)splat(0x1.8p23f);
  store_i8(to, levels);
  return levels;
}

// What is left of the weights' zero, once the tiles have centred or flipped the levels.
inline int zero_of_sums(const Quantization& q) {
  return q.zero - (centres_levels(q.coding) || flips_levels(q.coding) ? 128 : 0);
}

template <class Chunk, class Quads = U32>
XPLINEAR_INLINE void set_centres(Chunk& chunk, Index inputs) {
  if constexpr (!kDotsQuads) {
    using Halves = Vector<std::uint32_t, kVectorBytes / 2>;
    using Pairs = Vec<std::uint16_t>;
    for (Index k = 0; k < inputs; k += kVectorBytes) {
      const auto sums =
          (Vec<std::uint64_t>)dot_pairs(Quads{} + 0x01010101, read<Quads>(chunk.levels + k));
      const auto centres = (Vec<std::uint64_t>)(-((Pairs)sums + (Pairs)(sums >> 32)) << 7);
      write(chunk.centres + k / 8, __builtin_convertvector(centres, Halves));
    }
  }
}

}  // namespace
}  // namespace xplinear
