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

template <class T, class Use>
XPLINEAR_INLINE void with_result_type(Type type, Use use) {
  if constexpr (sizeof(T) == 8)
    use(std::integral_constant<Type, Type::f64>{});
  else
    with_constant<Type::f32, Type::f16, Type::bf16>(type, use);
}

template <class T, class Activation, bool Gradient>
XPLINEAR_ONE_COPY void finish_as(Rows<T> z, Rows<T> other, Index rows, Index columns, Output y,
                                 Index y_stride) {
  const auto result = [&](Index column) __attribute__((always_inline)) {
    const Vec<T> first = load<T>(z.data + column), second = load<T>(other.data + column);
    if constexpr (Gradient) return Activation::template times_slope<T>(first, second);
    return Activation::template value<T>(first + second);
  };
  const Index size = size_of(y.type);
  for (Index row = 0; row < rows; ++row, z.data += z.stride, other.data += other.stride) {
    char* target = y.data + row * y_stride;
    Index column = 0;
    // A costly activation hides the tests in the second loop, and is compiled once.
    if constexpr (Activation::info.cost == kCheap && !Gradient) {
      with_result_type<T>(y.type, [&](auto stored) __attribute__((always_inline)) {
        for (; column + kLanes<T> <= columns; column += kLanes<T>)
          store<T, stored>(target + column * size_of(stored), result(column));
      });
    }
    for (; column < columns; column += kLanes<T>) {
      const Vec<T> values = result(column);
      Type type = y.type;
      asm volatile("" : "+r"(type));  // or GCC copies the loop for each type
      with_result_type<T>(type, [&](auto stored) __attribute__((always_inline)) {
        if (__builtin_expect(column + kLanes<T> > columns, false))
          store_first<T, stored>(target + column * size, values, columns - column);
        else
          store<T, stored>(target + column * size, values);
      });
    }
  }
}

// Writes activation(z + other), or other · activation'(z), to `region` of a result whose matrices
// are (height, width).
template <class T, bool Gradient = false>
XPLINEAR_ONE_COPY void finish(Rows<T> z, Rows<T> other, ActivationCode activation, const Output& y,
                              Index height, Index width, const Region& region) {
  const Index size = size_of(y.type);
  char* target = y.data + ((region.batch * height + region.row) * width + region.column) * size;
  Activations::with(activation, [&](auto chosen) {
    finish_as<T, decltype(chosen), Gradient>(z, other, region.rows, region.columns,
                                             {target, y.type}, width * size);
  });
}

}  // namespace
}  // namespace xplinear
