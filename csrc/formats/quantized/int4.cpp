// Step for step as the definition in Python does it. As there, a lane is a block, so that sums
// over a block's weights are taken in their order.
#include "formats/quantized/int4.hpp"

#include "isa/bytes.hpp"

namespace xplinear {
namespace {

constexpr int kSize = 32, kBytes = 18, kBlocks = 4;
constexpr float kLargestHalf = 65504;

using Floats = Vector<float, 4 * kBlocks>;
using Integers = Vector<std::int32_t, 4 * kBlocks>;

XPLINEAR_INLINE Floats all(float value) { return value - Floats{}; }
XPLINEAR_INLINE Floats magnitude(Floats v) { return (Floats)((Integers)v & 0x7fffffff); }
XPLINEAR_INLINE Floats nonzero(Floats v) { return v == 0 ? all(1) : v; }
XPLINEAR_INLINE Floats rounded(Floats v) { return v + 0x1.8p23f - 0x1.8p23f; }

XPLINEAR_INLINE Floats levels_of(Floats weights, Floats divisors) {
  Floats levels = weights / divisors;
  levels = levels > -8 ? levels : all(-8);
  return rounded(levels < 7 ? levels : all(7));
}

struct Halves {
  Floats values;
  Integers bits;
};

Halves nearest_halves(Floats values) {
  const Floats size = magnitude(values) < kLargestHalf ? magnitude(values) : all(kLargestHalf);
  Integers exponent = ((Integers)size >> 23) - (127 - 14);
  exponent &= exponent > 0;
  const Floats step = (Floats)((exponent + (127 - 24)) << 23), steps = rounded(size / step);
  const Integers sign = (values < 0) & 0x8000;
  return {steps * (values < 0 ? -step : step),
          sign + (exponent << 10) + __builtin_convertvector(steps, Integers)};
}

Floats best_scales(const Floats* weights, Floats peaks) {
  Floats best = nearest_halves(peaks / -8).values, best_gain{};
  const Floats trials[] = {best, peaks / -7.2f, peaks / -8.8f};
  for (const Floats& trial : trials) {
    const Floats divisors = nonzero(trial);
    Floats match{}, energy{};
    for (int i = 0; i < kSize; ++i) {
      const Floats levels = levels_of(weights[i], divisors);
      match += weights[i] * levels, energy += levels * levels;
    }
    const Floats fitted = nearest_halves(match / nonzero(energy)).values;
    const Floats gain = fitted * (2 * match - fitted * energy);
    if (&trial == trials) best_gain = trial * (2 * match - trial * energy);
    const Integers wins = gain > best_gain * (1 + 0x1p-18f);
    best = wins ? fitted : best, best_gain = wins ? gain : best_gain;
  }
  return best;
}

}  // namespace

bool encode_int4(const float* row, Index n, char* const* items) {
  for (Index k = 0; k < n; k += kBlocks * kSize) {
    const Index count = smaller(kBlocks * kSize, n - k);
    float padded[kBlocks][kSize] = {};
    std::memcpy(padded, row + k, count * sizeof(float));
    Floats weights[kSize], peaks = all(-0.0f);
    Integers fits = ~Integers{};
    for (int i = 0; i < kSize; ++i) {
      weights[i] = Floats{padded[0][i], padded[1][i], padded[2][i], padded[3][i]};
      fits &= magnitude(weights[i]) <= 8 * kLargestHalf;
      peaks = magnitude(weights[i]) > magnitude(peaks) ? weights[i] : peaks;
    }
    if (!(fits[0] & fits[1] & fits[2] & fits[3])) return false;

    const Halves scales = nearest_halves(best_scales(weights, peaks));
    const auto stored = [&](int i) {
      return __builtin_convertvector(levels_of(weights[i], nonzero(scales.values)), Integers) + 8;
    };
    char blocks[kBlocks][kBytes];
    for (int b = 0; b < kBlocks; ++b) write(blocks[b], static_cast<std::uint16_t>(scales.bits[b]));
    for (int i = 0; i < kSize / 2; ++i) {
      const Integers pairs = stored(i) | stored(i + kSize / 2) << 4;
      for (int b = 0; b < kBlocks; ++b) blocks[b][2 + i] = static_cast<char>(pairs[b]);
    }
    std::memcpy(items[0] + k / kSize * kBytes, blocks, ceil_div(count, kSize) * kBytes);
  }
  return true;
}

}  // namespace xplinear
