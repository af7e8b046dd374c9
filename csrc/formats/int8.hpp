// Signed 8-bit levels, with a float32 scale for every 32 inputs.
#pragma once

#include "formats/record.hpp"

namespace xplinear {
namespace {

struct Int8 {
  static constexpr Index group = 32;
  static constexpr Part parts[] = {{"values", 1, 1}, {"scales", 4, group}};
  static constexpr FormatInfo info = format_info("int8", parts);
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
