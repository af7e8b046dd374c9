// Rows of Q, K and V as 16-bit levels. Each row has a step of its own, so that no token changes
// the rounding of another.
#pragma once

#include "ops/jobs.hpp"
#include "runtime/attention_tiles.hpp"
#include "tiles/epilogue.hpp"

namespace xplinear {
namespace {

constexpr float kHighestLevel = 32767;
// Rows that are rounded together, so that their steps fill a vector.
constexpr Index kRowGroup = kLanes<float>;

// Adding the shifter leaves the nearest integer in a float's lowest bits.
XPLINEAR_INLINE U32 pair_of_levels(F32 first, F32 first_factor, F32 second, F32 second_factor) {
  const F32 shifter = splat(0x1.8p23f);
  return ((U32)fma(first, first_factor, shifter) & 0xffff) |
         (U32)fma(second, second_factor, shifter) << 16;
}

// As sum_across, for the greatest lane of each of kRowGroup vectors.
template <int Run = 1>
XPLINEAR_INLINE void greatest_across(U32* vectors) {
  XPLINEAR_UNROLL
  for (int i = 0; i < kRowGroup / Run; i += 2) {
    const U32 a = interleave<std::uint32_t, Run, false>(vectors[i], vectors[i + 1]),
              b = interleave<std::uint32_t, Run, true>(vectors[i], vectors[i + 1]);
    vectors[i / 2] = a > b ? a : b;
  }
  if constexpr (2 * Run < kRowGroup) greatest_across<2 * Run>(vectors);
}

// At most 0.2% under 1/√x, and never over: a guess from the bits, and a step of Newton's.
XPLINEAR_INLINE F32 inverse_root_from_below(F32 x) {
  const F32 guess = (F32)(0x5f3759df - ((U32)x >> 1));
  return guess * fma(x * guess, guess * -0.5f, splat(1.5f));
}

// Each function takes up to kRowGroup rows, writes that many, and returns their steps. A row that
// is not finite gets a step that is not.
class Rounder {
 public:
  // Of the values: the least that the greatest level stands for.
  static constexpr float kLeastRange = 0x1p-60f;

  Rounder(const Attention& call, ScratchLayout& scratch)
      : pairs(ceil_div(call.depth, 2)),
        pair_stride(round_up(pairs, kLanes<float>)),
        value_stride(round_up(call.value_depth, kLanes<float>)),
        depth_(call.depth),
        value_depth_(call.value_depth),
        staged_stride_(larger(2 * pair_stride, value_stride)),
        staged_(scratch.reserve<float>(kRowGroup * staged_stride_)) {}

  // Queries or keys. A row's levels have the norm kHighestLevel, so no dot product overflows. Pair
  // i has the elements i and i + pairs.
  XPLINEAR_ONE_COPY F32 round_by_norm(const Strided& from, Index count, LevelPair* to,
                                      const Worker& worker) const {
    const Index half = pairs, width = pair_stride;
    const auto [x, stride] = readable(from, count, depth_, 2 * width, worker);
    F32 squares[kRowGroup] = {};
    for (Index i = 0; i < depth_; i += kLanes<float>) {
      const float* row = x + i;
      XPLINEAR_UNROLL
      for (int r = 0; r < kRowGroup; ++r, row += stride) {
        const F32 part = in_register(load<float>(row));
        squares[r] = fma(part, part, squares[r]);
      }
    }
    sum_across<float, kRowGroup>(squares);
    const F32 square = squares[0] + 0x1p-100f;  // which outweighs all that has underflowed
    const F32 factors = inverse_root_from_below(square) * kHighestLevel;
    float each[kRowGroup];
    write(each, factors);
    for (Index i = 0; i < width; i += kLanes<float>) {
      const float* row = x + i;
      LevelPair* target = to + i;
      _Pragma("GCC unroll 4") for (int r = 0; r < kRowGroup; ++r, row += stride, target += width)
          write(target, pair_of_levels(load<float>(row), splat(each[r]), load<float>(row + half),
                                       splat(each[r])));
    }
    return 1 / factors + (square - square);
  }

  // Values, of which it returns the ranges: kHighestLevel steps. A pair has the elements of two
  // neighbouring rows.
  XPLINEAR_ONE_COPY F32 round_by_range(const Strided& from, Index count, LevelPair* to,
                                       const Worker& worker) const {
    const Index width = value_stride;
    const auto [x, stride] = readable(from, count, value_depth_, width, worker);
    U32 greatest[kRowGroup];  // as bits, among which NaN is above infinity
    XPLINEAR_UNROLL
    for (int r = 0; r < kRowGroup; ++r) greatest[r] = (U32)splat(kLeastRange);
    for (Index i = 0; i < width; i += kLanes<float>) {
      const float* row = x + i;
      XPLINEAR_UNROLL
      for (int r = 0; r < kRowGroup; ++r, row += stride) {
        const U32 part = (U32)magnitude<float>(load<float>(row));
        greatest[r] = part > greatest[r] ? part : greatest[r];
      }
    }
    greatest_across(greatest);
    float each[kRowGroup];
    write(each, kHighestLevel / (F32)greatest[0]);
    for (Index i = 0; i < width; i += kLanes<float>) {
      const float* row = x + i;
      LevelPair* target = to + i;
      _Pragma("GCC unroll 4") for (int r = 0; r < kRowGroup;
                                   r += 2, row += 2 * stride, target += width)
          write(target, pair_of_levels(load<float>(row), splat(each[r]), load<float>(row + stride),
                                       splat(each[r + 1])));
    }
    return (F32)greatest[0];
  }

  const Index pairs, pair_stride, value_stride;

 private:
  // A whole group of rows with `width` floats, in place or padded with zeros.
  XPLINEAR_INLINE Rows<float> readable(const Strided& from, Index count, Index columns, Index width,
                                       const Worker& worker) const {
    if (count == kRowGroup && columns == width && from.holds<float>() &&
        from.column_stride == sizeof(float))
      return {reinterpret_cast<const float*>(from.data), from.row_stride / Index{sizeof(float)}};
    float* staged = staged_.in(worker);
    if (count < kRowGroup || columns < width)
      std::memset(staged, 0, kRowGroup * width * sizeof(float));
    gather(from, count, columns, staged, width);
    return {staged, width};
  }

  const Index depth_, value_depth_, staged_stride_;
  const Buffer<float> staged_;
};

}  // namespace
}  // namespace xplinear
