// The running softmax of a strip of queries, whose weights become 16-bit levels.
#pragma once

#include <initializer_list>

#include "ops/attention/averages.hpp"
#include "ops/attention/levels.hpp"
#include "ops/attention/span.hpp"

namespace xplinear {
namespace {

template <int Count, class Use>
XPLINEAR_INLINE void each_of(Use use) {
  XPLINEAR_UNROLL
  for (int i = 0; i < Count; ++i) use(i);
}

// As exp_of_negative, within 1e-4, for several vectors side by side.
template <int Count>
XPLINEAR_INLINE void rough_exp_of_negative(F32* x) {
  // 2ʳ over |r| <= 1/2, with the least greatest relative error.
  constexpr float kPower[] = {0.05517167f, 0.24261113f, 0.69326097f, 0.99992806f};
  constexpr float kShifter = 0x1.8p23f + 127, kLog2E = 1.44269504f;
  F32 shifted[Count], sum[Count];
  // Here the power's exponent is 0, which makes it 0. GCC has no one-step maximum with a constant.
  const F32 lowest = in_register(splat(-88.0f));
  each_of<Count>([&](int i) { x[i] = higher(x[i], lowest); });
  each_of<Count>([&](int i) { shifted[i] = fma(x[i], splat(kLog2E), splat(kShifter)); });
  each_of<Count>([&](int i) { sum[i] = kShifter - shifted[i]; });
  each_of<Count>(
      [&](int i) { x[i] = fma(x[i], splat(kLog2E), sum[i]), sum[i] = splat(kPower[0]); });
  each_of<3>([&](int term) {
    each_of<Count>([&](int i) { sum[i] = fma(sum[i], x[i], splat(kPower[term + 1])); });
  });
  each_of<Count>([&](int i) { x[i] = sum[i] * (F32)((U32)shifted[i] << 23); });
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
      write(steps + v * kWidth, F32{}), write(fades + v * kWidth, F32{});
      total_[v] = exp_of_negative<float>(peak_[v] - shift_for<float>(peak_[v]));
    }
  }

  // Turns the rows of `keys` in a block's scores into rows of pairs, for keys 2i and 2i + 1, from
  // the first row of `scores` on.
  template <int Vectors>
  XPLINEAR_ONE_COPY void take(float* scores, Span keys, const float* ranges) {
    F32 top[Vectors], odd[Vectors], shift[Vectors], added[Vectors] = {}, weighted[Vectors] = {};
    const auto at = [=](Index key, int v) { return scores + key * kStrip + v * kWidth; };
    each_of<Vectors>([&](int v) {
      top[v] = peak_[v], odd[v] = higher(top[v], load<float>(at(keys.end - 1, v)));
    });
    for (Index key = keys.first + 1; key < keys.end; key += 2)  // two chains, to hide the latency
      each_of<Vectors>([&](int v) {
        top[v] = higher(top[v], load<float>(at(key - 1, v)));
        odd[v] = higher(odd[v], load<float>(at(key, v)));
      });
    each_of<Vectors>([&](int v) { shift[v] = shift_for<float>(top[v] = higher(top[v], odd[v])); });

    const auto weigh = [&](Index key, auto rows) __attribute__((always_inline)) {
      constexpr int count = rows * Vectors;
      F32 weights[count];
      each_of<count>([&](int i) {
        weights[i] = load<float>(at(key + i / Vectors, i % Vectors)) - shift[i % Vectors];
      });
      rough_exp_of_negative<count>(weights);
      each_of<count>([&](int i) {
        const F32 term = weights[i] * ranges[key + i / Vectors];
        added[i % Vectors] += weights[i], weighted[i % Vectors] += term;
        write(at(key + i / Vectors, i % Vectors), term);
      });
    };
    constexpr std::integral_constant<int, 2> rows;
    Index next = keys.first;
    for (; next + rows <= keys.end; next += rows) weigh(next, rows);
    for (; next < keys.end; ++next) weigh(next, std::integral_constant<int, 1>{});

    F32 factor[Vectors];
    each_of<Vectors>([&](int v) {
      const F32 fade = exp_of_negative<float>(peak_[v] - shift[v]);
      peak_[v] = top[v];
      total_[v] = fma(total_[v], fade, added[v]), bound_[v] = fma(bound_[v], fade, weighted[v]);
      const F32 sum = weighted[v] + 0x1p-75f;  // so that no step is subnormal
      factor[v] = kHighestLevel / sum;
      write(steps + v * kWidth, sum * (1 / kHighestLevel / kHighestLevel));
      write(fades + v * kWidth, fade);
      if (keys.first % 2) write(at(keys.first - 1, v), F32{});
      if (keys.end % 2) write(at(keys.end, v), F32{});
    });
    float* levels = scores;
    for (Index key = keys.first / 2 * 2; key < keys.end; key += 2, levels += kStrip)
      each_of<Vectors>([&](int v) {
        write(levels + v * kWidth, pair_of_levels(load<float>(at(key, v)), factor[v],
                                                  load<float>(at(key + 1, v)), factor[v]));
      });
  }

  // After the last block is taken: makes its steps and fades give averages. Returns a bit for each
  // query whose values were too small to round, too large to add up, or not finite.
  std::uint32_t conclude() {
    U32 bit, failed{};
    for (int lane = 0; lane < kWidth; ++lane) bit[lane] = 1u << lane;
    for (Index v = 0; v < kStrip / kWidth; ++v, bit <<= kWidth) {
      const F32 total = total_[v], bound = bound_[v], factor = total == 0 ? F32{} : 1 / total;
      for (float* each : {steps + v * kWidth, fades + v * kWidth})
        write(each, load<float>(each) * factor);
      const F32 least = bound == 0 ? F32{} : total * (0x1p15f * Rounder::kLeastRange);
      U32 own = bound < 0x1p127f ? U32{} : bit;
      own = bound < least ? bit : own;
      failed |= total == total ? own : U32{};  // NaN scores are no failure
    }
    sum_across<std::uint32_t, 1>(&failed);
    return failed[0];
  }

 private:
  // A weight is exp(score - peak). No sum is greater than `bound_`, the weighted sum of the ranges.
  F32 peak_[kStrip / kWidth], total_[kStrip / kWidth], bound_[kStrip / kWidth];
};

}  // namespace
}  // namespace xplinear
