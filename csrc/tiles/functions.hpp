// Elementary functions on vectors. Each keeps NaN and cannot overflow.
#pragma once

#include <limits>

#include "isa/simd.hpp"

namespace xplinear {
namespace {

// Polynomials are mpmath.chebyfit's, highest power first.
//   exp:  (eʳ - 1 - r) / r² over |r| <= ln(2) / 2.
//   tail: P in Φ(-a) = exp(-a²/2) · t · P(2t - 1), where t = 4 / (4 + a), over a <= saturated.
template <class T>
struct Constants;

template <>
struct Constants<float> {
  static constexpr int fraction_bits = 23, exponent_bias = 127;
  static constexpr float least_exponent = -87.0f;  // eˣ is still a normal number
  static constexpr float saturated = 15.0f;        // beyond it the GELUs' gates are 0 or 1
  static constexpr float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
  static constexpr float exp[] = {0.001392617611993558f, 0.008363173074513711f,
                                  0.041666554662050534f, 0.1666657702559799f, 0.5f};
  static constexpr float tail[] = {
      0.00010873250528788211f, -0.00040107820356065815f, -0.0009206617470058719f,
      0.0018960832053156944f,  0.015110129056162153f,    0.046627654375373744f,
      0.09678353711412328f,    0.1519743012499531f,      0.18882129313624557f};
};

template <>
struct Constants<double> {
  static constexpr int fraction_bits = 52, exponent_bias = 1023;
  static constexpr double least_exponent = -708.0;
  static constexpr double saturated = 40.0;
  static constexpr double ln2_high = 0.6931471803691238, ln2_low = 1.9082149292705877e-10;
  static constexpr double exp[] = {2.0914679376583935e-09,
                                   2.510520637395701e-08,
                                   2.7557273661348637e-07,
                                   2.7557255425746435e-06,
                                   2.4801587325533363e-05,
                                   0.00019841269874800493,
                                   0.0013888888888883752,
                                   0.008333333333326141,
                                   0.04166666666666667,
                                   0.1666666666666667,
                                   0.5};
  static constexpr double tail[] = {
      1.938514025422759e-09,   -3.3305284525845056e-09, -1.54079194111681e-08,
      3.74292234683558e-08,    6.12594105751081e-08,    -2.533404230732856e-07,
      -1.5274569075613358e-07, 1.4784972038595835e-06,  1.7705474884967622e-07,
      -8.785495893842533e-06,  -4.7644682670621476e-07, 5.777355693352388e-05,
      3.3335964036489524e-05,  -0.00040770458737036285, -0.0008699230793804824,
      0.0018850472394628139,   0.01509914372202384,     0.04663046448999607,
      0.09678435018556969,     0.15197416049297216,     0.18882128260393782};
};

template <class T, int Count>
XPLINEAR_INLINE Vec<T> polynomial(const T (&coefficients)[Count], Vec<T> x) {
  Vec<T> sum = splat(coefficients[0]);
  XPLINEAR_UNROLL
  for (int i = 1; i < Count; ++i) sum = fma(sum, x, splat(coefficients[i]));
  return sum;
}

// eˣ = power · (1 + excess), for |x| <= -least_exponent.
template <class T>
struct Exponential {
  Vec<T> power, excess;

  XPLINEAR_INLINE explicit Exponential(Vec<T> x) {
    using C = Constants<T>;
    // Adding this leaves x / ln 2, rounded and biased as an exponent, in the lowest bits.
    constexpr T shifter = T(1.5) * T(Bits<T>{1} << C::fraction_bits) + C::exponent_bias;
    const Vec<T> shifted = fma(x, splat(T(1.4426950408889634)), splat(shifter));
    const Vec<T> whole = shifted - shifter;
    const Vec<T> r = fma(whole, splat(-C::ln2_low), fma(whole, splat(-C::ln2_high), x));
    power = (Vec<T>)((Vec<Bits<T>>)shifted << C::fraction_bits);
    excess = fma(r * r, polynomial(C::exp, r), r);
  }
};

// eˣ for x <= 0, with subnormal results flushed to 0.
template <class T>
XPLINEAR_INLINE Vec<T> exp_of_negative(Vec<T> x) {
  const Exponential<T> e(x);
  return x < Constants<T>::least_exponent ? Vec<T>{} : fma(e.power, e.excess, e.power);
}

template <class T>
XPLINEAR_INLINE Vec<T> magnitude(Vec<T> z) {
  return (Vec<T>)((Vec<Bits<T>>)z & (~Bits<T>{0} >> 1));
}

template <class V>
XPLINEAR_INLINE V at_least(V z, V least) {
  least = in_register(least);  // or GCC compares and blends, where one instruction would do
  return least > z ? least : z;
}

template <class T>
XPLINEAR_INLINE Vec<T> bounded(Vec<T> z) {
  const Vec<T> limit = splat(Constants<T>::saturated);
  z = limit < z ? limit : z;
  return -limit > z ? -limit : z;
}

// The nearest finite value, for a factor beside one that vanishes faster than it grows.
template <class T>
XPLINEAR_INLINE Vec<T> finite_below(Vec<T> z) {
  constexpr T lowest = std::numeric_limits<T>::lowest();
  return splat(lowest) > z ? splat(lowest) : z;
}

template <class T>
XPLINEAR_INLINE Vec<T> finite(Vec<T> z) {
  constexpr T highest = std::numeric_limits<T>::max();
  return finite_below<T>(splat(highest) < z ? splat(highest) : z);
}

template <class T>
XPLINEAR_INLINE Vec<T> sigmoid(Vec<T> z) {
  const Vec<T> small = exp_of_negative<T>(-magnitude<T>(z));
  return (z < 0 ? small : splat(T(1))) / (1 + small);
}

template <class T>
XPLINEAR_INLINE Vec<T> tanh(Vec<T> z) {
  const Exponential<T> e(-2 * magnitude<T>(bounded<T>(z)));
  const Vec<T> exp_minus_1 = fma(e.power, e.excess, e.power - 1);
  const Vec<T> positive = (0 - exp_minus_1) / (2 + exp_minus_1);
  return z < 0 ? -positive : positive;
}

template <class T>
XPLINEAR_INLINE Vec<T> normal_cdf(Vec<T> z) {
  const Vec<T> distance = magnitude<T>(bounded<T>(z));
  const Vec<T> t = 4 / (4 + distance);
  const Vec<T> tail = exp_of_negative<T>(T(-0.5) * distance * distance) * t *
                      polynomial(Constants<T>::tail, fma(t, splat(T(2)), splat(T(-1))));
  return z < 0 ? tail : 1 - tail;
}

}  // namespace
}  // namespace xplinear
