// Rows of Q, K and V as 16-bit levels. Each row has a step of its own, so that no token changes
// the rounding of another.
#pragma once

#include "ops/attention/averages.hpp"
#include "ops/jobs.hpp"
#include "runtime/attention_tiles.hpp"
#include "runtime/packing.hpp"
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
    vectors[i / 2] = higher(a, b);
  }
  if constexpr (2 * Run < kRowGroup) greatest_across<2 * Run>(vectors);
}

// At most 0.2% under 1/√x, and never over: a guess from the bits, and a step of Newton's.
XPLINEAR_INLINE F32 inverse_root_from_below(F32 x) {
  const F32 guess = (F32)(0x5f3759df - ((U32)x >> 1));
  return guess * fma(x * guess, guess * -0.5f, splat(1.5f));
}

// Each function takes up to kMostRows rows, and writes whole groups of rows and of steps. All are
// measured before any is rounded, which hides the wait for the sums across lanes. A row that is not
// finite gets a step that is not.
class Rounder {
 public:
  static constexpr Index kMostRows = kPanel;
  // Of the values: the least that the highest level stands for.
  static constexpr float kLeastRange = 0x1p-60f;

  Rounder(const Attention& call, ScratchLayout& scratch)
      : pairs(ceil_div(call.depth, 2)),
        pair_stride(round_up(pairs, kLanes<float>)),
        value_stride(round_up(call.value_depth, kLanes<float>)),
        depth_(call.depth),
        value_depth_(call.value_depth),
        staged_(scratch.reserve<float>(kMostRows * larger(2 * pair_stride, value_stride))) {}

  // Queries or keys. A row's levels have the norm kHighestLevel, so no dot product overflows. Pair
  // i has the elements i and i + pairs.
  XPLINEAR_ONE_COPY void round_by_norm(const Strided& from, Index count, LevelPair* to,
                                       float* steps, const Worker& worker) const {
    const Index half = pairs, width = pair_stride, depth = depth_,
                groups = ceil_div(count, kRowGroup);
    Rows<float> rows[kMostRows / kRowGroup];
    float factors[kMostRows];
    find_groups(from, count, depth, 2 * width, rows, worker);
    for (Index group = 0; group < groups; ++group) {
      F32 squares[kRowGroup];
      reduce_rows(rows[group], depth, squares, F32{},
                  [](F32 sum, F32 x) { return fma(x, x, sum); });
      sum_across<float, kRowGroup>(squares);
      const F32 square = squares[0] + 0x1p-100f;  // which outweighs all that has underflowed
      const F32 factor = inverse_root_from_below(square) * kHighestLevel;
      write(factors + group * kRowGroup, factor);
      write(steps + group * kRowGroup, 1 / factor + (square - square));
    }
    for (Index group = 0; group < groups; ++group) {
      const Index stride = rows[group].stride;
      for (Index i = 0; i < width; i += kLanes<float>) {
        const float *x = rows[group].data + i, *factor = factors + group * kRowGroup;
        LevelPair* target = to + group * kRowGroup * width + i;
        XPLINEAR_UNROLL
        for (int r = 0; r < kRowGroup; ++r, x += stride, target += width) {
          asm("" : "+r"(x), "+r"(target));  // or GCC keeps every row's addresses, on the stack
          write(target, pair_of_levels(load<float>(x), splat(factor[r]), load<float>(x + half),
                                       splat(factor[r])));
        }
      }
    }
  }

  // Values, whose ranges are kHighestLevel steps. A pair has the elements of two neighbouring rows.
  XPLINEAR_ONE_COPY void round_by_range(const Strided& from, Index count, LevelPair* to,
                                        float* ranges, const Worker& worker) const {
    const Index width = value_stride, groups = ceil_div(count, kRowGroup);
    Rows<float> rows[kMostRows / kRowGroup];
    float factors[kMostRows];
    find_groups(from, count, value_depth_, width, rows, worker);
    for (Index group = 0; group < groups; ++group) {
      U32 greatest[kRowGroup];  // as bits, among which NaN is above infinity
      reduce_rows(rows[group], width, greatest, (U32)splat(kLeastRange),
                  [](U32 most, F32 x) { return higher(most, (U32)magnitude<float>(x)); });
      greatest_across(greatest);
      write(factors + group * kRowGroup, kHighestLevel / (F32)greatest[0]);
      write(ranges + group * kRowGroup, greatest[0]);
    }
    for (Index group = 0; group < groups; ++group) {
      const Index stride = rows[group].stride;
      for (Index i = 0; i < width; i += kLanes<float>) {
        const float *x = rows[group].data + i, *factor = factors + group * kRowGroup;
        LevelPair* target = to + group * kRowGroup / 2 * width + i;
        XPLINEAR_UNROLL
        for (int r = 0; r < kRowGroup; r += 2, x += 2 * stride, target += width) {
          asm("" : "+r"(x), "+r"(target));
          write(target, pair_of_levels(load<float>(x), splat(factor[r]), load<float>(x + stride),
                                       splat(factor[r + 1])));
        }
      }
    }
  }

  const Index pairs, pair_stride, value_stride;

 private:
  // Whole groups of rows with `width` floats, in place or padded with zeros.
  XPLINEAR_INLINE void find_groups(const Strided& from, Index count, Index columns, Index width,
                                   Rows<float>* groups, const Worker& worker) const {
    const bool are_whole =
        columns == width && from.holds<float>() && from.column_stride == sizeof(float);
    for (Index row = 0; row < count; row += kRowGroup) {
      const Strided group = from.from(row, 0);
      const Index height = smaller(kRowGroup, count - row);
      if (are_whole && height == kRowGroup) {
        *groups++ = {reinterpret_cast<const float*>(group.data),
                     group.row_stride / Index{sizeof(float)}};
        continue;
      }
      float* staged = staged_.in(worker) + row * width;
      if (height < kRowGroup || columns < width)
        std::memset(staged, 0, kRowGroup * width * sizeof(float));
      gather(group, height, columns, staged, width);
      *groups++ = {staged, width};
    }
  }

  template <class V, class Take>
  static XPLINEAR_INLINE void reduce_rows(Rows<float> group, Index columns, V* results, V start,
                                          Take take) {
    XPLINEAR_UNROLL
    for (int r = 0; r < kRowGroup; ++r) results[r] = start;
    for (Index i = 0; i < columns; i += kLanes<float>) {
      const float* x = group.data + i;
      XPLINEAR_UNROLL
      for (int r = 0; r < kRowGroup; ++r, x += group.stride)
        results[r] = take(results[r], load<float>(x));
    }
  }

  const Index depth_, value_depth_;
  const Buffer<float> staged_;
};

}  // namespace
}  // namespace xplinear
