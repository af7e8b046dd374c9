// Lays out bfloat16 for fma_pairs: two inputs in a word, the first in its upper half. Each function
// returns the least biased exponent of the numbers that are not zero, which is 0 for a subnormal.
#pragma once

#include "tiles/gather.hpp"

namespace xplinear {
namespace {

constexpr int kNoExponent = 256;
// If two exponents add up to this, their product's last bit is a normal float's first.
constexpr int kLeastExponentsOfAProduct = 2 * (127 + 7) - 126;

using Halves = Vec<std::uint16_t>;
constexpr int kHalves = 2 * kLanes<float>;

class LeastExponent {
 public:
  // Doubling drops the sign, and subtracting 1 makes zeros the greatest.
  XPLINEAR_INLINE void see(Halves numbers) {
    const Halves sizes = numbers + numbers - 1;
    least_ = sizes < least_ ? sizes : least_;
  }

  XPLINEAR_INLINE int value() const {
    std::uint16_t sizes[kHalves], least = 0xffff;
    write(sizes, least_);
    for (const std::uint16_t size : sizes) least = size < least ? size : least;
    return (least + 1) >> 8;
  }

 private:
  Halves least_ = Halves{} + 0xffff;
};

XPLINEAR_INLINE Halves load_halves(const char* from, Index count) {
  return count >= kHalves ? read<Halves>(from) : (Halves)load_bytes(from, 2 * count);
}

// From `count` numbers in a row. It writes whole vectors, and may do so in place.
XPLINEAR_INLINE int copy_as_pairs(const char* from, Index count, float* to) {
  LeastExponent least;
  for (Index i = 0; i < count; i += kHalves) {
    const Halves numbers = load_halves(from + 2 * i, count - i);
    least.see(numbers);
    write(to + i / 2, (U32)numbers << 16 | (U32)numbers >> 16);
  }
  return least.value();
}

// Half of the lanes of `low` and `high`, in turn.
template <bool Second, int... Lane>
XPLINEAR_INLINE Halves zip(Halves low, Halves high, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(low, high,
                                 (Lane / 2 + Lane % 2 * kHalves + Second * kHalves / 2)...);
#else
  return __builtin_shuffle(low, high,
                           Halves{(Lane / 2 + Lane % 2 * kHalves + Second * kHalves / 2)...});
#endif
}

// From (depth, width) weights in which either axis adjoins, to a row of whole vectors for each
// pair.
XPLINEAR_ONE_COPY inline int stage_pairs(const Strided w, Index depth, Index width, float* to) {
  constexpr int lanes = kLanes<float>;
  const Index stride = round_up(width, lanes);
  if (w.column_stride != 2) {
    gather(Strided{w.data, Type::f32, 4, w.column_stride}, depth / 2, width, to, stride);
    for (Index i = 0; depth % 2 && i < stride; ++i)
      write(to + depth / 2 * stride + i,
            i < width ? std::uint32_t{read<std::uint16_t>(w.from(depth - 1, i).data)} : 0);
    return copy_as_pairs(reinterpret_cast<char*>(to), 2 * ceil_div(depth, 2) * stride, to);
  }
  constexpr auto all = std::make_integer_sequence<int, kHalves>{};
  LeastExponent firsts, seconds;
  for (Index k = 0; k < depth; k += 2, to += stride) {
    for (Index i = 0; i < width; i += kHalves) {
      const char* from = w.from(k, i).data;
      const Halves first = load_halves(from, width - i);
      const Halves second = k + 1 < depth ? load_halves(from + w.row_stride, width - i) : Halves{};
      firsts.see(first), seconds.see(second);
      write(to + i, zip<false>(second, first, all));
      if (i + lanes < width) write(to + i + lanes, zip<true>(second, first, all));
    }
  }
  return smaller(firsts.value(), seconds.value());
}

}  // namespace
}  // namespace xplinear
