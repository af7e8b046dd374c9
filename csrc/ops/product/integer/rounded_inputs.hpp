// Rows of X on their way to the integer tiles: balanced if the weights are, and rounded to 8 bits.
#pragma once

#include "ops/jobs.hpp"
#include "runtime/integer_tiles.hpp"
#include "tiles/balance.hpp"
#include "tiles/gather.hpp"

namespace xplinear {
namespace {

// Where a strip of rounded rows lies.
struct RoundedStrip {
  char* levels;  // each chunk's rows, then the next chunk's
  RowTerms* terms;
  Index row, rows;
};

class RoundedInputs {
 public:
  RoundedInputs(const Product& p, const IntegerMethod& method, ScratchLayout& scratch)
      : p_(p), method_(method), floats_(scratch.reserve<float>(kMostRoundedRows * kChunk)) {}

  // The strip's rows from `first` to `end`.
  void round(const RoundedStrip& strip, Index first, Index end, Worker& worker) const {
    for (; first < end; first += method_.rounded_together) {
      const Index rows = smaller(method_.rounded_together, end - first);
      std::uint32_t seen[kMostRoundedRows] = {};
      round_rows(strip, first, rows, 1, seen, worker);
      for (Index row = first; row < first + rows; ++row)
        if (!(seen[row - first] & kNotTiny) && is_tiny(strip.row + row, worker))
          round_rows(strip, row, 1, kGain, seen, worker);
    }
  }

 private:
  // The scales of a row under 2⁻⁶³ may be subnormal, alone or times those of the weights. Such a
  // row is rounded at a larger size.
  static constexpr std::uint32_t kNotTiny = 0x60000000;
  static constexpr float kGain = 0x1p40f;

  static XPLINEAR_INLINE std::uint32_t any_bits(const float* x, Index count) {
    std::uint32_t bits = 0;
    for (Index i = 0; i < count; ++i) bits |= read<std::uint32_t>(x + i);
    return bits & 0x7fffffff;
  }

  XPLINEAR_ONE_COPY bool is_tiny(Index row, Worker& worker) const {
    std::uint32_t bits = 0;
    F32 centred{};
    for (Index k = 0; k < p_.n && !(bits & kNotTiny); k += kChunk) {
      const FloatRows part = floats_of(row, 1, k, &centred, worker);
      bits |= any_bits(part.x, part.inputs);
    }
    return bits && !(bits & kNotTiny) && __builtin_isfinite(sum_of_lanes(centred) * kGain);
  }

  // `seen` gets the bits of a few inputs of each row, which nearly always show that it is not tiny.
  XPLINEAR_ONE_COPY void round_rows(const RoundedStrip& strip, Index first, Index rows, float gain,
                                    std::uint32_t* seen, Worker& worker) const {
    F32 centred[kMostRoundedRows];
    for (Index k = 0; k < p_.n; k += kChunk) {
      FloatRows part = floats_of(strip.row + first, rows, k, centred, worker);
      for (Index row = 0; k == 0 && row < rows; ++row)
        seen[row] = any_bits(part.x + row * part.stride, 8);
      if (gain != 1) {  // of one row
        for (Index i = 0; i < part.inputs; ++i) floats_.in(worker)[i] = part.x[i] * gain;
        part.x = floats_.in(worker);
      }
      method_.round(*p_.quantization, part,
                    strip.levels + (k / kChunk * strip.rows + first) * method_.chunk_bytes);
    }
    for (Index row = 0; row < rows; ++row)
      strip.terms[first + row] = {p_.balance && p_.n ? sum_of_lanes(centred[row]) * gain : 0,
                                  gain == 1 ? 1 : 1 / kGain};
  }

  // One chunk of some rows. If they are balanced, it adds to each row's x · centres.
  XPLINEAR_INLINE FloatRows floats_of(Index first, Index rows, Index k, F32* centred,
                                      Worker& worker) const {
    const Index inputs = smaller(kChunk, p_.n - k), padded = whole_blocks(*p_.quantization, inputs);
    float* const copy = floats_.in(worker);
    FloatRows part{copy, kChunk, rows, padded};
    const Strided x = matrix_of(p_.x, 0);
    if (p_.x.rows.count == 1 && p_.x.step == 4 && x.holds<float>() && padded == inputs) {
      part.x = reinterpret_cast<const float*>(x.from(first, k).data),
      part.stride = x.row_stride / 4;
    } else {
      gather(p_.x, {0, first, rows, k, inputs}, copy, kChunk);
      for (Index row = 0; inputs < padded && row < rows; ++row)
        std::memset(copy + row * kChunk + inputs, 0, (padded - inputs) * sizeof *copy);
    }
    if (!p_.balance) return part;
    const Balance balance(p_.balance, p_.n);
    for (Index row = 0; row < rows; ++row) {
      const F32 sums =
          balance.apply_to_inputs(part.x + row * part.stride, k, padded, copy + row * kChunk);
      centred[row] = k ? centred[row] + sums : sums;
    }
    return {copy, kChunk, rows, padded};
  }

  const Product& p_;
  const IntegerMethod& method_;
  const Buffer<float> floats_;
};

}  // namespace
}  // namespace xplinear
