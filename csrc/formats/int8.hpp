// Signed 8-bit levels, with a float32 scale for every 32 inputs.
#pragma once

#include "formats/record.hpp"

namespace xplinear {
namespace {

// Step for step as the definition in Python does it.
inline bool encode_int8(const float* weights, Index n, char* const* items) {
  for (Index k = 0; k < n; k += kInt8Group) {
    const Index count = smaller(kInt8Group, n - k);
    float group[kInt8Group] = {};
    if (count == kInt8Group)
      std::memcpy(group, weights + k, sizeof group);
    else
      std::memcpy(group, weights + k, count * sizeof(float));
    // As integers, magnitudes keep their order and NaN is the greatest.
    std::int32_t peak = 0;
    for (const float& weight : group) {
      const std::int32_t magnitude = read<std::int32_t>(&weight) & 0x7fffffff;
      peak = magnitude > peak ? magnitude : peak;
    }
    const float half = read<float>(&peak) / 127 / 2, spread = half * 129;
    const float scale = (spread - (spread - half)) * 2, divisor = scale == 0 ? 1 : scale;
    if (!__builtin_isfinite(scale * 127)) return false;
    constexpr float shifter = 0x1.8p23f;  // adding it rounds to a whole number
    std::int8_t levels[kInt8Group];
    for (Index i = 0; i < kInt8Group; ++i) {
      const auto level = static_cast<std::int32_t>(group[i] / divisor + shifter - shifter);
      levels[i] = static_cast<std::int8_t>(level < -127 ? -127 : level > 127 ? 127 : level);
    }
    std::memcpy(items[0] + k, levels, count);
    write(items[1] + k / kInt8Group * sizeof scale, scale);
  }
  return true;
}

struct Int8 {
  static constexpr Index group = kInt8Group;
  static constexpr Part parts[] = {{"values", 1, 1}, {"scales", 4, group}};
  static constexpr FormatInfo info = format_info("int8", parts, encode_int8);
  static constexpr Index most_streamed_rows = 32;
  using Decoded = float;

  using Shared = F32;
  static XPLINEAR_INLINE Shared load_shared(const char* const* items) {
    return load<float>(items[0]);
  }
  static XPLINEAR_INLINE F32 decode(const char* values, Shared scales, int) {
    return load<float, Type::i8>(values) * scales;
  }
};

}  // namespace
}  // namespace xplinear
