// Balanced weights are stored(i, k) · multipliers[k] + centres[k]. A product gives both to X.
#pragma once

#include "isa/simd.hpp"
#include "runtime/packing.hpp"

namespace xplinear {
namespace {

struct Balance {
  const float *multipliers, *centres;

  Balance(const float* both, Index n) : multipliers(both), centres(both + balance_length(n)) {}

  // For whole vectors of inputs from k on. The lanes of the result add up to x · centres.
  XPLINEAR_INLINE F32 apply_to_inputs(const float* x, Index k, Index count, float* to) const {
    constexpr int lanes = kLanes<float>;
    F32 sums[2] = {};
    for (Index i = 0; i < count; i += 2 * lanes) {
      XPLINEAR_UNROLL
      for (int v = 0; v < 2; ++v) {
        const Index at = i + v * lanes;
        const F32 inputs = load<float>(x + at);
        sums[v] = fma(inputs, load<float>(centres + k + at), sums[v]);
        write(to + at, inputs * load<float>(multipliers + k + at));
      }
    }
    return sums[0] + sums[1];
  }

  // For whole vectors of one output's weights, from input k on.
  XPLINEAR_INLINE void apply_to_row(Index k, Index count, float* row) const {
    for (Index i = 0; i < count; i += kLanes<float>)
      write(row + i,
            load<float>(row + i) * load<float>(multipliers + k + i) + load<float>(centres + k + i));
  }

  // For a row of outputs for each input from k on. It rounds in float, whatever T is.
  template <class T>
  void apply_to_weights(Index k, Index depth, T* rows, Index stride) const {
    using Singles = Vector<float, 4 * kLanes<T>>;
    for (Index input = k; input < k + depth; ++input, rows += stride)
      for (Index i = 0; i < stride; i += kLanes<T>) {
        const Singles stored = __builtin_convertvector(load<T>(rows + i), Singles);
        write(rows + i,
              __builtin_convertvector(stored * multipliers[input] + centres[input], Vec<T>));
      }
  }
};

}  // namespace
}  // namespace xplinear
