// What the native test's cases share: random arrays against guard pages, and comparisons.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "guard_pages.hpp"
#include "isa/sets.hpp"
#include "runtime/views.hpp"

using namespace xplinear;

namespace {

thread_local std::mt19937 generator;

template <class Value>
Value one_of(std::initializer_list<Value> values) {
  return values.begin()[generator() % values.size()];
}

constexpr Type kFloatingTypes[] = {Type::f32, Type::f64, Type::f16, Type::bf16};

Type floating_type(bool in_double) {
  return in_double && generator() % 2 ? Type::f64
                                      : one_of({Type::f32, Type::f32, Type::f16, Type::bf16});
}

// An array that ends, or else starts, at an inaccessible page.
class Array {
 public:
  View view{};

  Array(Type type, std::vector<Index> shape, bool transposed = false) {
    view.type = type;
    view.shape.ndim = static_cast<int>(shape.size());
    bytes_ = size_of(type);
    for (int i = view.shape.ndim - 1; i >= 0; --i) {
      const int last = view.shape.ndim - 1;
      const int axis = transposed && i >= last - 1 ? 2 * last - 1 - i : i;
      view.shape.length[axis] = shape[axis], view.stride[axis] = bytes_;
      bytes_ *= shape[axis];
    }
    mapped_ = round_up(bytes_, page_bytes());
    memory_ = map_guarded(mapped_);
    view.data = memory_ + (generator() % 4 ? mapped_ - bytes_ : 0);
  }
  Array(const Array&) = delete;
  ~Array() { unmap_guarded(memory_, mapped_); }

  // Random signs and fractions with magnitudes from 1/16 to 1, in any of the types.
  Array& fill() {
    for (char* p = view.data; p < view.data + bytes_; p += size_of(view.type)) {
      const std::uint32_t bits = generator(), sign = bits >> 31, exponent = bits >> 29 & 3;
      const std::uint32_t single = sign << 31 | (123 + exponent) << 23 | (bits & 0x7fffff);
      float value;
      std::memcpy(&value, &single, 4);
      const double wide = value;
      const std::uint16_t half = sign << 15 | (11 + exponent) << 10 | (bits & 0x3ff);
      const std::uint16_t brain = single >> 16;
      const std::uint8_t byte = bits, flag = exponent > 0;
      const void* const sources[] = {&value, &wide, &half, &brain, &byte, &flag};
      std::memcpy(p, sources[static_cast<int>(view.type)], size_of(view.type));
    }
    return *this;
  }

  Array& fill_with_any_bytes() {
    for (Index i = 0; i < bytes_; ++i) view.data[i] = static_cast<char>(generator());
    return *this;
  }

  double at(std::initializer_list<Index> index) const {
    const char* p = view.data;
    for (int axis = 0; axis < view.shape.ndim; ++axis)
      if (view.shape.length[axis] > 1) p += index.begin()[axis] * view.stride[axis];
    std::uint64_t bits = 0;
    std::memcpy(&bits, p, size_of(view.type));
    if (view.type == Type::f16) {
      const int exponent = bits >> 10 & 31, fraction = bits & 1023;
      const double magnitude =
          std::ldexp(fraction + (exponent ? 1024 : 0), (exponent ? exponent : 1) - 25);
      return bits >> 15 ? -magnitude : magnitude;
    }
    if (size_of(view.type) == 1) return static_cast<std::int8_t>(bits);
    if (view.type == Type::bf16) bits <<= 16;
    float single;
    double wide;
    std::memcpy(&single, &bits, 4), std::memcpy(&wide, &bits, 8);
    return view.type == Type::f64 ? wide : single;
  }

  bool has_the_bits_of(const Array& other) const {
    return std::memcmp(view.data, other.view.data, bytes_) == 0;
  }

 private:
  char* memory_;
  Index bytes_, mapped_;
};

// `magnitude` bounds the terms that were summed.
bool is_close(double got, double wanted, double magnitude, Type type) {
  if (type == Type::f16) wanted = std::fmin(wanted, 65536);  // as `at` reads an infinity
  const double roundings[] = {0x1p-24, 0x1p-53, 0x1p-11, 0x1p-8};
  const double summing = 16 * roundings[type == Type::f64] * (1 + magnitude);
  return std::fabs(got - wanted) <= summing + roundings[static_cast<int>(type)] * std::fabs(wanted);
}

// Runs a call on one thread and on several, and wants the same bits, and `path` if that is set.
template <class Call>
bool runs_alike(Outcome (*kernel)(const Call&, const Control&), Call call, const Array& y,
                const char* path = nullptr) {
  const Array again(y.view.type, {product_of(y.view.shape, 0, y.view.shape.ndim)});
  const Outcome alone = kernel(call, {1, nullptr, nullptr});
  if (path && std::strcmp(alone.path, path) != 0) {
    std::printf("A call meant for the path %s took %s.\n", path, alone.path);
    return false;
  }
  call.y.data = again.view.data;
  return alone.status == Status::done &&
         kernel(call, {one_of({2, 3, 5}), nullptr, nullptr}).status == Status::done &&
         y.has_the_bits_of(again);
}

}  // namespace
