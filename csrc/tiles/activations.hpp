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

struct Relu2 {
  static constexpr ActivationInfo info{"relu2", kCheap};
  template <class T>
  static XPLINEAR_INLINE Vec<T> value(Vec<T> z) {
    return z < 0 ? Vec<T>{} : z * z;
  }
  template <class T>
  static XPLINEAR_INLINE Vec<T> times_slope(Vec<T> z, Vec<T> dy) {
    return z <= 0 ? Vec<T>{} : 2 * (dy * z);
  }
};

struct QuickGelu {
  static constexpr ActivationInfo info{"quick_gelu", kExponential};
  static constexpr double kSharpness = 1.702;
  template <class T>
  static XPLINEAR_INLINE Vec<T> value(Vec<T> z) {
    return finite_below<T>(z) * sigmoid<T>(T(kSharpness) * z);
  }
  template <class T>
  static XPLINEAR_INLINE Vec<T> times_slope(Vec<T> z, Vec<T> dy) {
    return Silu::times_slope<T>(T(kSharpness) * z, dy);
  }
};

struct LeakyRelu {
  static constexpr ActivationInfo info{"leaky_relu", kCheap};
  static constexpr double kLeak = 0.01;
  template <class T>
  static XPLINEAR_INLINE Vec<T> value(Vec<T> z) {
    return z > 0 ? z : T(kLeak) * z;
  }
  template <class T>
  static XPLINEAR_INLINE Vec<T> times_slope(Vec<T> z, Vec<T> dy) {
    return z > 0 ? dy : T(kLeak) * dy;
  }
};

// max(z, 0) + log(1 + e), where e = exp(-|z|). The logarithm is 2 atanh(s) for s = e / (2 + e),
// which is at most 1/3, so each term of its series is under a ninth of the last.
struct Softplus {
  static constexpr ActivationInfo info{"softplus", 2 * kExponential};
  template <class T>
  static XPLINEAR_INLINE Vec<T> value(Vec<T> z) {
    constexpr int terms = sizeof(T) == 4 ? 7 : 16;
    const Vec<T> e = exp_of_negative<T>(-magnitude<T>(z)), twice_s = e / (1 + T(0.5) * e),
                 square = T(0.25) * twice_s * twice_s;
    Vec<T> series = splat(T(1) / (2 * terms + 1));
    XPLINEAR_UNROLL
    for (int i = terms - 1; i > 0; --i) series = fma(series, square, splat(T(1) / (2 * i + 1)));
    return Relu::value<T>(z) + fma(twice_s * square, series, twice_s);
  }
  template <class T>
  static XPLINEAR_INLINE Vec<T> times_slope(Vec<T> z, Vec<T> dy) {
    return dy * sigmoid<T>(z);
  }
};

using Activations = Table<ActivationCode, ActivationInfo, Identity, Relu, Gelu, GeluTanh, Silu,
                          Sigmoid, Tanh, Relu2, QuickGelu, LeakyRelu, Softplus>;

constexpr ActivationCode kIdentity = Activations::code_of<Identity>();

}  // namespace
}  // namespace xplinear
