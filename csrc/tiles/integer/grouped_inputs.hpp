// Rounds X with a scale for each block of 32 inputs, beside weights in small groups.
#pragma once

#include "tiles/integer/rounding.hpp"
#include "tiles/tile.hpp"

namespace xplinear {
namespace {

// A chunk of one row of X, rounded to 8 bits. The middle arrays have an item for each kStep
// inputs, and those of one group are alike.
struct RoundedChunk {
  std::int8_t levels[kChunk];
  float scales[kChunk / kStep];
  std::int32_t starts[kChunk / kStep];  // -zero · the group's sum, as the tiles' sums begin
  float sums[kChunk / kStep];           // scale · the group's sum, for the weights' offsets
  std::uint32_t centres[kDotsQuads ? 2 : kChunk / 8];  // see `centres_levels`
};

// Rounds one step of inputs for each lane, from step `first` on. Only `steps` of them are read.
XPLINEAR_INLINE void round_steps(const Quantization& q, const float* x, Index first, Index steps,
                                 RoundedChunk& to) {
  constexpr int lanes = kLanes<float>;
  constexpr auto add = [](I32 a, I32 b) { return (I32)((U32)a + (U32)b); };
  constexpr auto larger = [](I32 a, I32 b) { return larger_of(a, b); };
  const bool in_halves = sums_in_16_bits(q.coding);
  x += first * kStep;

  I32 each[lanes] = {};
  XPLINEAR_UNROLL
  for (Index step = 0; step < lanes; ++step) {
    if (step == steps) break;
    prefetch(address_of(x + step * kStep) + 8 * kChunk);
    I32 peak{};
    XPLINEAR_UNROLL
    for (int i = 0; i < kStep; i += lanes)
      peak = larger(peak, least_scales(q.coding, load<float>(x + step * kStep + i)));
    each[step] = peak;
  }
  const Scales scales(combine_pairs(combine_across(each, larger), larger));
  XPLINEAR_UNROLL
  for (int step = 0; step < lanes; ++step) each[step] = I32{};

  // A 16-bit sum takes the first two inputs of each quad, or the last two, in the order of the
  // levels. Their totals are kept in the two halves of one integer.
  U32 is_high{};
  for (int i = 0; in_halves && i < lanes; ++i)
    is_high[i] = i & (q.coding == Coding::nibbles ? 4 : 2) ? ~0u : 0;
  XPLINEAR_UNROLL
  for (Index step = 0; step < lanes; ++step) {
    if (step == steps) break;
    U32 total{};
    XPLINEAR_UNROLL
    for (int i = 0; i < kStep; i += lanes)
      total += round_into(to.levels + (first + step) * kStep + i, load<float>(x + step * kStep + i),
                          splat(scales.inverses[step]));
    each[step] = (I32)((total & ~is_high) | (total << 16 & is_high));
  }
  I32 totals = combine_across(each, add);
  if (group_of(q) > kStep) totals = combine_pairs(totals, add);

  const I32 low = (I32)((U32)totals << 16) >> 16, high = (I32)((U32)totals - (U32)low) >> 16;
  const std::uint32_t zero = zero_of_sums(q);
  const U32 low_start = (U32)low * -zero, high_start = (U32)high * -zero;
  write(to.scales + first, scales.values);
  write(to.starts + first, in_halves ? (low_start & 0xffff) | high_start << 16 : low_start);
  write(to.sums + first, scales.values * __builtin_convertvector(low + high, F32));
}

// Into the order of the quads of nibbles.
XPLINEAR_INLINE void part_even_from_odd(RoundedChunk& chunk, Index inputs) {
  constexpr std::uint8_t order[16] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
  for (Index k = 0; k < inputs; k += kVectorBytes)
    write(chunk.levels + k, look_up(read<U32>(chunk.levels + k), repeat_table(order)));
}

void round_grouped(const Quantization& q, const FloatRows& from, char* chunks) {
  const Index steps = from.inputs / kStep;
  for (Index row = 0; row < from.rows; ++row) {
    RoundedChunk& to = reinterpret_cast<RoundedChunk*>(chunks)[row];
    for (Index first = 0; first < steps; first += kLanes<float>)
      round_steps(q, from.x + row * from.stride, first, smaller(kLanes<float>, steps - first), to);
    if (q.coding == Coding::nibbles) part_even_from_odd(to, from.inputs);
    if (centres_levels(q.coding)) set_centres(to, from.inputs);
  }
}

}  // namespace
}  // namespace xplinear
