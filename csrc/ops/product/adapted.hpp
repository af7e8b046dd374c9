// Float products in which X takes the weights' balance and rotation, as each thread stages it. The
// tiles then read the weights as they are stored.
#pragma once

#include "formats/quantized/rotation.hpp"
#include "ops/product/phases.hpp"
#include "runtime/thresholds.hpp"
#include "tiles/balance.hpp"
#include "tiles/gather.hpp"
#include "tiles/tile.hpp"

namespace xplinear {
namespace {

// It fixes the bits, so it does not depend on the rows.
inline bool adapts_inputs(const Product& p) {
  const bool is_rotated = p.quantization && p.quantization->is_rotated;
  return (p.balance || is_rotated) && !p.is_transposed && p.m >= kLeastOutputsToAdaptInputs;
}

// Writes a row of X in whole blocks of kRotated. Returns x · centres, or NaN if a number is not
// finite.
XPLINEAR_ONE_COPY float adapt_row(const Operand& x, const Adaptation& to_weights, Index row,
                                  float* to) {
  constexpr int lanes = kLanes<float>;
  const Index n = to_weights.inputs, padded = round_up(n, kRotated);
  const char* source = x.data + offset_of(x.rows, row);
  const bool is_readable = x.step == 4 && Strided{source, x.type, 0, 4}.holds<float>();
  const Index in_place = is_readable ? n / kRotated * kRotated : 0;
  if (in_place < n) gather(x, {0, row, 1, in_place, n - in_place}, to + in_place, 0);
  if (n < padded) std::memset(to + n, 0, (padded - n) * sizeof *to);
  const auto [multipliers, centres] = Balance(to_weights.balance, to_weights.balance ? n : 0);
  const bool is_rotated = to_weights.is_rotated;
  F32 total{};
  for (Index first = 0; first < padded; first += kChain * kRotated) {
    F32 sums[kRotatedVectors] = {}, zeros[kRotatedVectors] = {};
    for (Index k = first; k < smaller(padded, first + kChain * kRotated); k += kRotated) {
      const float* block = (k < in_place ? reinterpret_cast<const float*>(source) : to) + k;
      F32 v[kRotatedVectors];
      XPLINEAR_UNROLL
      for (int i = 0; i < kRotatedVectors; ++i) {
        v[i] = load<float>(block + i * lanes);
        if (!multipliers) continue;
        sums[i] = fma(v[i], load<float>(centres + k + i * lanes), sums[i]);
        v[i] *= load<float>(multipliers + k + i * lanes);
      }
      if (is_rotated) rotate<1, false>(reinterpret_cast<const float*>(v), v);
      XPLINEAR_UNROLL
      for (int i = 0; i < kRotatedVectors; ++i)
        write(to + k + i * lanes, v[i]), zeros[i] = fma(v[i], F32{}, zeros[i]);
    }
    XPLINEAR_UNROLL
    for (int i = 0; i < kRotatedVectors; ++i) total += sums[i] + zeros[i];
  }
  return sum_of_lanes(total);
}

template <class Multiply>
Outcome multiply_adapted(const Product& p, const Control& control, Multiply multiply) {
  Adaptation adaptation{p.n, p.balance, p.quantization && p.quantization->is_rotated, false};
  Product stored = p;
  stored.balance = nullptr, stored.adaptation = &adaptation;
  Quantization unrotated;
  if (adaptation.is_rotated) {
    unrotated = *p.quantization, unrotated.is_rotated = false;
    stored.quantization = &unrotated, stored.n = round_up(p.n, kRotated);
  }
  Outcome outcome = multiply(stored, control);
  if (!adaptation.met_special || outcome.status != Status::done) return outcome;

  // Adapting turns an infinity into NaN, so such rows meet the decoded weights instead.
  outcome.status = with_shared_memory(4 * round_up(p.n, kRotated), control, [&](char* memory) {
    const auto is_special = [&](Index row) {
      return !__builtin_isfinite(adapt_row(p.x, adaptation, row, reinterpret_cast<float*>(memory)));
    };
    Status status = Status::done;
    for (Index row = 0, end; row < p.rows && status == Status::done; row = end) {
      if (end = row + 1; !is_special(row)) continue;
      while (p.x.rows.count == 1 && end < p.rows && is_special(end)) ++end;
      const Operand x = as_matrix(p.x.data + offset_of(p.x.rows, row), p.x.type, end - row,
                                  p.x.rows.stride[0], p.x.step);
      status = multiply(rows_of(p, x, row), control).status;
    }
    return status;
  });
  return outcome;
}

}  // namespace
}  // namespace xplinear
