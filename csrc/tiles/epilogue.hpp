// From sums to the result: bias, activation and the single rounding.
#pragma once

#include "tiles/activations.hpp"
#include "tiles/gather.hpp"

namespace xplinear {
namespace {

// Rows of T that are padded to whole vectors.
template <class T>
struct Rows {
  const T* data;
  Index stride;
};

template <class T, Type Stored, class Activation, bool Gradient>
XPLINEAR_ONE_COPY void finish_as(Rows<T> z, Rows<T> other, Index rows, Index columns, char* y,
                                 Index y_stride) {
  const auto result = [&](Index column) __attribute__((always_inline)) {
    const Vec<T> first = load<T>(z.data + column), second = load<T>(other.data + column);
    if constexpr (Gradient) return Activation::template times_slope<T>(first, second);
    return Activation::template value<T>(first + second);
  };
  for (Index row = 0; row < rows; ++row, z.data += z.stride, other.data += other.stride) {
    char* target = y + row * y_stride;
    Index column = 0;
    // A costly activation hides the test in the second loop, and is compiled once.
    if constexpr (Activation::info.cost == kCheap && !Gradient) {
      for (; column + kLanes<T> <= columns; column += kLanes<T>)
        store<T, Stored>(target + column * size_of(Stored), result(column));
    }
    for (; column < columns; column += kLanes<T>) {
      const Vec<T> values = result(column);
      if (__builtin_expect(column + kLanes<T> > columns, false)) {
        store_first<T, Stored>(target + column * size_of(Stored), values, columns - column);
        break;
      }
      store<T, Stored>(target + column * size_of(Stored), values);
    }
  }
}

// Writes activation(z + other), or other · activation'(z), to `region` of a result whose matrices
// are (height, width).
template <class T, bool Gradient = false>
void finish(Rows<T> z, Rows<T> other, ActivationCode activation, const Output& y, Index height,
            Index width, const Region& region) {
  const Index size = size_of(y.type);
  char* target = y.data + ((region.batch * height + region.row) * width + region.column) * size;
  Activations::with(activation, [&](auto chosen) {
    const auto as = [&](auto stored) {
      finish_as<T, decltype(stored)::value, decltype(chosen), Gradient>(
          z, other, region.rows, region.columns, target, width * size);
    };
    if constexpr (sizeof(T) == 8)
      with_constant<Type::f64>(y.type, as);
    else
      with_constant<Type::f32, Type::f16, Type::bf16>(y.type, as);
  });
}

}  // namespace
}  // namespace xplinear
