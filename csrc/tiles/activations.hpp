// The table of activations. An entry has its name and cost, its `value`, and `times_slope`, which
// is dy · activation'(z). At an infinity both give their limits.
#pragma once

#include "runtime/dispatch.hpp"
#include "runtime/kernels.hpp"
#include "tiles/functions.hpp"

namespace xplinear {
namespace {

// In vector FMAs, for choosing the number of threads.
constexpr int kCheap = 0, kExponential = 20;

struct Identity {
  static constexpr ActivationInfo info{"identity", kCheap};
  template <class T>
  static XPLINEAR_INLINE Vec<T> value(Vec<T> z) {
    return z;
  }
  template <class T>
  static XPLINEAR_INLINE Vec<T> times_slope(Vec<T>, Vec<T> dy) {
    return dy;
  }
};

struct Relu {
  static constexpr ActivationInfo info{"relu", kCheap};
  template <class T>
  static XPLINEAR_INLINE Vec<T> value(Vec<T> z) {
    return z < 0 ? Vec<T>{} : z;
  }
  template <class T>
  static XPLINEAR_INLINE Vec<T> times_slope(Vec<T> z, Vec<T> dy) {
    return z <= 0 ? Vec<T>{} : dy;
  }
};

struct Gelu {
  static constexpr ActivationInfo info{"gelu", kExponential};
  template <class T>
  static XPLINEAR_INLINE Vec<T> value(Vec<T> z) {
    return finite_below<T>(z) * normal_cdf<T>(z);
  }
  template <class T>
  static XPLINEAR_INLINE Vec<T> times_slope(Vec<T> z, Vec<T> dy) {
    z = bounded<T>(z);
    const Vec<T> density = T(0.3989422804014327) * exp_of_negative<T>(T(-0.5) * z * z);
    return dy * fma(z, density, normal_cdf<T>(z));
  }
};

// z · sigmoid(z · (kLinear + kCubic · z²)), since (1 + tanh u) / 2 = sigmoid(2u).
struct GeluTanh {
  static constexpr ActivationInfo info{"gelu_tanh", kExponential};
  static constexpr double kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;
  template <class T>
  static XPLINEAR_INLINE Vec<T> value(Vec<T> z) {
    // If the cube overflows, the sigmoid of that infinity is still right.
    return finite_below<T>(z) * sigmoid<T>(z * fma(z * z, splat(T(kCubic)), splat(T(kLinear))));
  }
  template <class T>
  static XPLINEAR_INLINE Vec<T> times_slope(Vec<T> z, Vec<T> dy) {
    z = bounded<T>(z);
    const Vec<T> u = z * (T(kLinear) + T(kCubic) * z * z);
    const Vec<T> slope = T(kLinear) + T(3 * kCubic) * z * z;
    return dy * (sigmoid<T>(u) * (1 + z * slope * sigmoid<T>(-u)));
  }
};

struct Silu {
  static constexpr ActivationInfo info{"silu", kExponential};
  template <class T>
  static XPLINEAR_INLINE Vec<T> value(Vec<T> z) {
    return finite_below<T>(z) * sigmoid<T>(z);
  }
  template <class T>
  static XPLINEAR_INLINE Vec<T> times_slope(Vec<T> z, Vec<T> dy) {
    return dy * (sigmoid<T>(z) * (1 + finite<T>(z) * sigmoid<T>(-z)));
  }
};

struct Sigmoid {
  static constexpr ActivationInfo info{"sigmoid", kExponential};
  template <class T>
  static XPLINEAR_INLINE Vec<T> value(Vec<T> z) {
    return sigmoid<T>(z);
  }
  template <class T>
  static XPLINEAR_INLINE Vec<T> times_slope(Vec<T> z, Vec<T> dy) {
    return dy * (sigmoid<T>(z) * sigmoid<T>(-z));
  }
};

struct Tanh {
  static constexpr ActivationInfo info{"tanh", kExponential};
  template <class T>
  static XPLINEAR_INLINE Vec<T> value(Vec<T> z) {
    return tanh<T>(z);
  }
  template <class T>
  static XPLINEAR_INLINE Vec<T> times_slope(Vec<T> z, Vec<T> dy) {
    return dy * (4 * sigmoid<T>(2 * z) * sigmoid<T>(-2 * z));
  }
};

using Activations =
    Table<ActivationCode, ActivationInfo, Identity, Relu, Gelu, GeluTanh, Silu, Sigmoid, Tanh>;

constexpr ActivationCode kIdentity = Activations::code_of<Identity>();

}  // namespace
}  // namespace xplinear
