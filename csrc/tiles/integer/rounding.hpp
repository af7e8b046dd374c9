// Rounds X to 8 bits, with a scale for each block of 32 inputs.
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

// Rounds one step of inputs for each lane, from step `first` on. Only `steps` of them are read.
XPLINEAR_INLINE void round_steps(const Quantization& q, const float* x, Index first, Index steps,
                                 RoundedChunk& to) {
  constexpr int lanes = kLanes<float>;
  constexpr auto add = [](I32 a, I32 b) { return (I32)((U32)a + (U32)b); };
  constexpr auto larger = [](I32 a, I32 b) { return larger_of(a, b); };
  // As integers, magnitudes keep their order, and NaN is the largest.
  constexpr auto magnitude = [](F32 v) { return (I32)v & 0x7fffffff; };
  const bool limits = limits_pairs(q.coding), in_halves = sums_in_16_bits(q.coding);
  const bool centres = centres_levels(q.coding);
  x += first * kStep;

  I32 each[lanes] = {};
  for (Index step = 0; step < steps; ++step) {
    I32 peak{};
    XPLINEAR_UNROLL
    for (int i = 0; i < kStep; i += lanes) {
      const F32 v = load<float>(x + step * kStep + i) * (1.0f / 127);
      peak = larger(peak, magnitude(v));
      const auto add_floats = [](I32 a, I32 b) { return (I32)((F32)a + (F32)b); };
      if (limits) peak = larger(peak, magnitude((F32)combine_pairs((I32)v, add_floats)));
      if constexpr (!kDotsQuads) {
        if (!centres) continue;
        const I32 four =
            combine_pairs<4 % lanes>(combine_pairs(magnitude(v), add_floats), add_floats);
        peak = larger(peak, (I32)((F32)four * (127.0f / 252)));
      }
    }
    each[step] = peak;
  }
  const I32 peaks = combine_pairs(combine_across(each, larger), larger);
  const F32 divisors = (F32)larger(peaks, (I32)splat(FLT_MIN));
  // Zeros are common, and their scale must not make products subnormal, which is slow.
  const F32 scales = peaks == 0 ? F32{} : peaks < 0x7f800000 ? divisors : splat(__builtin_nanf(""));
  float inverses[lanes];
  write(inverses, 1.0f / divisors);

  // A 16-bit sum takes the first two inputs of each quad, or the last two, in the order of the
  // levels. Their totals are kept in the two halves of one integer.
  U32 is_high{};
  for (int i = 0; i < lanes; ++i)
    is_high[i] = in_halves && (i & (q.coding == Coding::nibbles ? 4 : 2)) ? ~0u : 0;
  for (Index step = 0; step < steps; ++step) {
    U32 total{};
    XPLINEAR_UNROLL
    for (int i = 0; i < kStep; i += lanes) {
      // Adding 1.5 · 2²³ leaves the nearest integer in the low bits.
      const F32 shifted =
          fma(load<float>(x + step * kStep + i), splat(inverses[step]), splat(0x1.8p23f));
      const U32 levels = (U32)shifted - (U32)splat(0x1.8p23f);
      store_i8(to.levels + (first + step) * kStep + i, levels);
      total += levels;
    }
    each[step] = (I32)((total & ~is_high) | (total << 16 & is_high));
  }
  for (Index step = steps; step < lanes; ++step) each[step] = I32{};
  I32 totals = combine_across(each, add);
  if (group_of(q) > kStep) totals = combine_pairs(totals, add);

  const I32 low = (I32)((U32)totals << 16) >> 16, high = (I32)((U32)totals - (U32)low) >> 16;
  const std::uint32_t zero = q.zero - (centres || flips_levels(q.coding) ? 128 : 0);
  const U32 low_start = (U32)low * -zero, high_start = (U32)high * -zero;
  write(to.scales + first, scales);
  write(to.starts + first, in_halves ? (low_start & 0xffff) | high_start << 16 : low_start);
  write(to.sums + first, scales * __builtin_convertvector(low + high, F32));
}

// Into the order of the quads of nibbles.
XPLINEAR_INLINE void part_even_from_odd(RoundedChunk& chunk, Index inputs) {
  constexpr std::uint8_t order[16] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
  for (Index k = 0; k < inputs; k += kVectorBytes)
    write(chunk.levels + k, look_up(read<U32>(chunk.levels + k), repeat_table(order)));
}

template <class Quads = U32>
XPLINEAR_INLINE void set_centres(RoundedChunk& chunk, Index inputs) {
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

void round_rows(const Quantization& q, const float* x, Index rows, Index inputs, RoundedChunk* to) {
  const Index steps = inputs / kStep;
  for (Index row = 0; row < rows; ++row) {
    for (Index first = 0; first < steps; first += kLanes<float>)
      round_steps(q, x + row * kChunk, first, smaller(kLanes<float>, steps - first), to[row]);
    if (q.coding == Coding::nibbles) part_even_from_odd(to[row], inputs);
    if (centres_levels(q.coding)) set_centres(to[row], inputs);
  }
}

}  // namespace
}  // namespace xplinear
