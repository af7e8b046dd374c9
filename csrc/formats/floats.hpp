// Weights that are plain floating-point numbers.
#pragma once

#include "formats/record.hpp"

namespace xplinear {
namespace {

template <Type Stored>
struct Floats {
  static constexpr Part parts[] = {{"values", size_of(Stored), 1}};
  static constexpr FormatInfo info = format_info(kTypes[static_cast<int>(Stored)].name, parts);
  static constexpr Index group = kUngrouped;
  using Decoded = std::conditional_t<Stored == Type::f64, double, float>;
  static constexpr Index most_streamed_rows = Stored == kTypeOf<Decoded> ? kAnyRows : 128;

  struct Shared {};
  static XPLINEAR_INLINE Shared load_shared(const char* const*) { return {}; }
  static XPLINEAR_INLINE Vec<Decoded> decode(const char* values, Shared, int) {
    return load<Decoded, Stored>(values);
  }
};

}  // namespace
}  // namespace xplinear
