// The weighted averages of the values, while keys arrive: accurate over any number of them.
#pragma once

#include "tiles/functions.hpp"

namespace xplinear {
namespace {

template <class T>
constexpr T kHidden = -static_cast<T>(__builtin_inf());

// NaN is passed over here, and reaches the result through its exponential.
template <class V>
XPLINEAR_INLINE V higher(V peak, V score) {
  return score > peak ? score : peak;
}

// What to subtract from scores. While a query has nothing to attend, its peak is -inf.
template <class T>
XPLINEAR_INLINE Vec<T> shift_for(Vec<T> peak) {
  return peak == kHidden<T> ? Vec<T>{} : peak;
}

// Keys whose terms are simply added up. It is whole blocks in both arrangements.
constexpr Index kFoldedKeys = 768;

// Adds to high + low, where low collects what the roundings of high lose (Knuth's two-sum).
template <class V>
XPLINEAR_INLINE void add_exactly(V& high, V& low, V term) {
  const V sum = high + term, taken = sum - high;
  low += (high - (sum - taken)) + (term - taken);
  high = sum;
}

// For a vector of queries, or one query in every lane. Its sums are `count` vectors, `step` apart.
template <class T>
class Averages {
 public:
  Vec<T> peak;  // the highest score so far; a weight is exp(score - peak)

  // `folded` has zeros for twice as many vectors as the sums, if it is set.
  // A sink is a first key with no value; -inf is none.
  void start(T* sums, Index count, Index step, T* folded, Vec<T> sink) {
    sums_ = sums, count_ = count, step_ = step, folded_ = folded;
    peak = sink, level_ = splat(kHidden<T>);
    total_ = exp_of_negative<T>(sink - shift_for<T>(sink));
    high_total_ = low_total_ = Vec<T>{};
  }

  // After `conclude`, a key's share is exp(score - shift) · factor. Joined as a log-sum-exp, the
  // factor would be lost beside a shift of -1e9.
  Vec<T> shift() const { return shift_for<T>(folded_ ? level_ : peak); }
  Vec<T> total() const { return total_; }
  Vec<T> factor() const { return total_ == 0 ? Vec<T>{} : 1 / total_; }

  // Fades what earlier keys gave, for a block whose weights add up to `added`.
  XPLINEAR_INLINE void advance(Vec<T> new_peak, Vec<T> added, bool has_sums) {
    const Vec<T> fade = exp_of_negative<T>(peak - shift_for<T>(new_peak));
    T* const sums = sums_;
    for (Index i = 0, step = step_, end = has_sums * count_ * step; i < end; i += step)
      write(sums + i, load<T>(sums + i) * fade);
    total_ = fma(total_, fade, added);
    peak = new_peak;
  }

  // Moves the sums into the folded ones, whose weights are exp(score - level). The level rises in
  // steps of at least 1, so the roundings of fading die away instead of adding up.
  XPLINEAR_ONE_COPY void fold() {
    const Vec<T> level = peak > level_ ? peak + 1 : level_, shift = shift_for<T>(level);
    const Vec<T> fade = exp_of_negative<T>(level_ - shift), gain = exp_of_negative<T>(peak - shift);
    T *sums = sums_, *folded = folded_;
    for (Index left = count_, step = step_; left > 0;
         --left, sums += step, folded += 2 * kLanes<T>) {
      Vec<T> high = load<T>(folded) * fade, low = load<T>(folded + kLanes<T>) * fade;
      add_exactly(high, low, load<T>(sums) * gain);
      write(folded, high), write(folded + kLanes<T>, low), write(sums, Vec<T>{});
    }
    high_total_ *= fade, low_total_ *= fade;
    add_exactly(high_total_, low_total_, total_ * gain);
    total_ = Vec<T>{}, level_ = level;
  }

  // Turns the sums, whose weights were multiplied by `shrink`, into averages. Returns false if one
  // may have overflowed.
  XPLINEAR_ONE_COPY bool conclude(T shrink) {
    if (folded_) unfold();
    const Vec<T> factor = this->factor();
    Vec<T> zero_if_finite{};
    T* const sums = sums_;
    for (Index i = 0, step = step_, end = count_ * step; i < end; i += step) {
      Vec<T> average = load<T>(sums + i) * factor;
      // Only rounding can take an average of finite values beyond the largest number.
      if (shrink != 1) average = average - average == 0 ? finite<T>(average / shrink) : average;
      zero_if_finite = fma(average, Vec<T>{}, zero_if_finite);
      write(sums + i, average);
    }
    zero_if_finite = total_ == total_ ? zero_if_finite : Vec<T>{};  // NaN scores are no overflow
    sum_across<T, 1>(&zero_if_finite);
    return zero_if_finite[0] == 0;
  }

 private:
  void unfold() {
    fold();
    for (Index i = 0; i < count_; ++i) {
      const Vec<T> high = load<T>(folded_ + 2 * i * kLanes<T>),
                   low = load<T>(folded_ + (2 * i + 1) * kLanes<T>);
      write(sums_ + i * step_, low == low ? high + low : high);  // an infinity leaves NaN in low
    }
    total_ = high_total_ + low_total_;
  }

  Vec<T> total_, level_, high_total_, low_total_;
  T *sums_, *folded_;
  Index count_, step_;
};

}  // namespace
}  // namespace xplinear
