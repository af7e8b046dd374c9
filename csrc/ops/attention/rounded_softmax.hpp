// The running softmax of a strip of queries, whose weights become 16-bit levels.
#pragma once

#include "ops/attention/averages.hpp"
#include "ops/attention/levels.hpp"
#include "ops/attention/span.hpp"

namespace xplinear {
namespace {

// As exp_of_negative, within 1e-4.
XPLINEAR_INLINE F32 rough_exp_of_negative(F32 x) {
  // 2ʳ over |r| <= 1/2, with the least greatest relative error.
  constexpr float kPower[] = {0.05517167f, 0.24261113f, 0.69326097f, 0.99992806f};
  constexpr float kShifter = 0x1.8p23f + 127, kLog2E = 1.44269504f;
  const F32 shifted = fma(x, splat(kLog2E), splat(kShifter));
  const F32 r = fma(x, splat(kLog2E), kShifter - shifted);
  const F32 power = polynomial(kPower, r) * (F32)((U32)shifted << 23);
  return x < Constants<float>::least_exponent ? F32{} : power;
}

// A weight's level also holds the range of its key's values. A query's levels in one block add up
// to kHighestLevel, so that no sum overflows and a hidden key has no say in the step.
class RoundedSoftmax {
  static constexpr Index kStrip = kEdgeStrip<float>, kWidth = kLanes<float>;

 public:
  // For the block that was last taken: what a level times one of V stands for, and the factor of
  // the sums before it.
  alignas(64) float steps[kStrip], fades[kStrip];

  // A sink is a first key with no value; -inf is none.
  void start(float sink) {
    for (Index v = 0; v < kStrip / kWidth; ++v) {
      peak_[v] = splat(sink), bound_[v] = F32{};
      total_[v] = exp_of_negative<float>(peak_[v] - shift_for<float>(peak_[v]));
    }
  }

  // Turns the rows of `keys` in a block's scores into rows of pairs, for keys 2i and 2i + 1.
  template <int Vectors>
  XPLINEAR_ONE_COPY void take(float* scores, Span keys, const float* ranges, LevelPair* levels) {
    F32 top[Vectors], odd[Vectors], shift[Vectors], added[Vectors] = {}, weighted[Vectors] = {};
    const auto each_vector = [](auto use) __attribute__((always_inline)) {
      XPLINEAR_UNROLL
      for (int v = 0; v < Vectors; ++v) use(v);
    };
    const auto at = [=](Index key, int v) { return scores + key * kStrip + v * kWidth; };
    each_vector([&](int v) {
      top[v] = peak_[v], odd[v] = higher(top[v], load<float>(at(keys.end - 1, v)));
    });
    for (Index key = keys.first + 1; key < keys.end; key += 2)  // two chains, to hide the latency
      each_vector([&](int v) {
        top[v] = higher(top[v], load<float>(at(key - 1, v)));
        odd[v] = higher(odd[v], load<float>(at(key, v)));
      });
    each_vector([&](int v) { shift[v] = shift_for<float>(top[v] = higher(top[v], odd[v])); });

    for (Index key = keys.first; key < keys.end; ++key) {
      const F32 range = splat(ranges[key]);
      each_vector([&](int v) {
        const F32 weight = rough_exp_of_negative(load<float>(at(key, v)) - shift[v]),
                  term = weight * range;
        added[v] += weight, weighted[v] += term;
        write(at(key, v), term);
      });
    }

    F32 factor[Vectors];
    each_vector([&](int v) {
      const F32 fade = exp_of_negative<float>(peak_[v] - shift[v]);
      peak_[v] = top[v];
      total_[v] = fma(total_[v], fade, added[v]), bound_[v] = fma(bound_[v], fade, weighted[v]);
      const F32 sum = weighted[v] + 0x1p-95f;
      factor[v] = kHighestLevel / sum;
      write(steps + v * kWidth, sum * (1 / kHighestLevel / kHighestLevel));
      write(fades + v * kWidth, fade);
      if (keys.first % 2) write(at(keys.first - 1, v), F32{});
      if (keys.end % 2) write(at(keys.end, v), F32{});
    });
    for (Index key = keys.first / 2 * 2; key < keys.end; key += 2, levels += kStrip)
      each_vector([&](int v) {
        write(levels + v * kWidth, pair_of_levels(load<float>(at(key, v)), factor[v],
                                                  load<float>(at(key + 1, v)), factor[v]));
      });
  }

  // What turns each query's sums into averages. It is -1 where the values were too small to round,
  // too large to add up, or not finite.
  void conclude(float* factors) const {
    for (Index v = 0; v < kStrip / kWidth; ++v) {
      const F32 total = total_[v], bound = bound_[v], failed = splat(-1.0f);
      F32 factor = bound < 0x1p127f ? 1 / total : failed;
      factor = bound < total * (0x1p15f * Rounder::kLeastRange) ? failed : factor;
      factor = total == total ? factor : total;  // NaN scores are no failure
      write(factors + v * kWidth, bound == 0 ? F32{} : factor);
    }
  }

 private:
  // A weight is exp(score - peak). No sum is greater than `bound_`, the weighted sum of the ranges.
  F32 peak_[kStrip / kWidth], total_[kStrip / kWidth], bound_[kStrip / kWidth];
};

}  // namespace
}  // namespace xplinear
