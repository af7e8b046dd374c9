// Float products whose X is first rewritten, once, into memory that the threads share.
#pragma once

#include "formats/quantized/rotation.hpp"
#include "ops/product/blocking.hpp"
#include "ops/product/phases.hpp"
#include "tiles/balance.hpp"
#include "tiles/gather.hpp"

namespace xplinear {
namespace {

// Some rows of X, each as `stride` floats, with one more number for each.
struct RewrittenRows {
  float *x, *terms;
  Index stride, first, rows;

  // The product of `count` of these rows, from `row` on.
  Product product(const Product& whole, Index row, Index count) const {
    Product part = whole;
    part.rows = count, part.first_bias_row = first + row;
    part.x = as_matrix(reinterpret_cast<char*>(x + row * stride), Type::f32, count, 4 * stride, 4);
    part.y.data += (first + row) * whole.m * size_of(whole.y.type);
    return part;
  }
};

template <class Rewrite>
struct RewritingPlan {
  static constexpr const char* kName = "rewriting";
  ScratchLayout scratch;
  Index tasks, each;
  const RewrittenRows& to;
  Rewrite& rewrite;

  void perform(Index task, Worker&) const {
    rewrite(to, task * each, smaller(each, to.rows - task * each));
  }
};

// For one run of rows after another: `rewrite(rows, row, count)` on the threads, then `use(rows)`.
template <class Rewrite, class Use>
Outcome with_rewritten_rows(const Product& p, Index floats, const Control& control, Rewrite rewrite,
                            Use use) {
  const Index stride = padded_stride<float>(floats), fitting = kMostSharedBytes / (4 * stride);
  const Index most = even_block(p.rows, larger(fitting, 1), fitting > kStrip ? 6 : 1);
  Outcome outcome{Status::done, nullptr};
  outcome.status = with_shared_memory(4 * most * (stride + 1), control, [&](char* memory) {
    float* const x = reinterpret_cast<float*>(memory);
    for (Index first = 0; first < p.rows && outcome.status == Status::done; first += most) {
      const RewrittenRows rows{x, x + most * stride, stride, first, smaller(most, p.rows - first)};
      // Rows that lie across memory are transposed in squares.
      const Index each = p.x.step == size_of(p.x.type) ? clamped(4096 / stride, 1, 16) : 16;
      const RewritingPlan<Rewrite> plan{{}, ceil_div(rows.rows, each), each, rows, rewrite};
      outcome = launch(plan, 1.0 * rows.rows * p.n, control);
      if (outcome.status == Status::done) outcome = use(rows);
    }
    return outcome.status;
  });
  return outcome;
}

// Whether X takes the weights' balance and rotation, so that tiles can read them as they are
// stored. It fixes the bits, so it does not depend on the rows.
inline bool adapts_inputs(const Product& p) {
  const bool is_rotated = p.quantization && p.quantization->is_rotated;
  return (p.balance || is_rotated) && !p.is_transposed && p.m >= kLeastOutputsToAdaptInputs;
}

// Returns x · centres, or NaN if a number is not finite.
XPLINEAR_INLINE float adapt_row(const Product& p, bool is_rotated, float* x) {
  const Index padded = round_up(p.n, kRotated);
  std::memset(x + p.n, 0, (padded - p.n) * sizeof *x);
  F32 centred{}, zeros[kRotatedVectors] = {};
  for (Index k = 0; k < padded; k += kChunk) {
    const Index count = smaller(kChunk, padded - k);
    if (p.balance) centred += Balance(p.balance, p.n).apply_to_inputs(x + k, k, count, x + k);
    for (float* block = x + k; block < x + k + count; block += kRotated) {
      F32 v[kRotatedVectors];
      if (is_rotated) rotate<1, false>(block, v);
      XPLINEAR_UNROLL
      for (int i = 0; i < kRotatedVectors; ++i) {
        if (is_rotated) write(block + i * kLanes<float>, v[i]);
        zeros[i] = fma(load<float>(block + i * kLanes<float>), F32{}, zeros[i]);
      }
    }
  }
  for (const F32 zero : zeros) centred += zero;
  return sum_of_lanes(centred);
}

template <class Multiply>
Outcome multiply_adapted(const Product& p, const Control& control, Multiply multiply) {
  const bool is_rotated = p.quantization && p.quantization->is_rotated;
  const auto copy = [&](const RewrittenRows& to, Index row, Index count) {
    gather(p.x, {0, to.first + row, count, 0, p.n}, to.x + row * to.stride, to.stride);
  };
  const auto rewrite = [&](const RewrittenRows& to, Index first, Index count) {
    copy(to, first, count);
    for (Index row = first; row < first + count; ++row)
      to.terms[row] = adapt_row(p, is_rotated, to.x + row * to.stride);
  };
  const auto use = [&](const RewrittenRows& rows) {
    Product stored = rows.product(p, 0, rows.rows);
    Quantization unrotated;
    if (is_rotated) {
      unrotated = *p.quantization, unrotated.is_rotated = false;
      stored.quantization = &unrotated, stored.n = round_up(p.n, kRotated),
      stored.has_short_chains = true;
    }
    stored.balance = nullptr, stored.row_terms = p.balance ? rows.terms : nullptr;
    Outcome outcome = multiply(stored, control);
    // Adapting would turn an infinity into NaN, so such rows meet the decoded weights instead.
    for (Index row = 0, end; row < rows.rows && outcome.status == Status::done; row = end + 1) {
      for (end = row; end < rows.rows && !__builtin_isfinite(rows.terms[end]);) ++end;
      if (end == row) continue;
      copy(rows, row, end - row);
      outcome.status = multiply(rows.product(p, row, end - row), control).status;
    }
    return outcome;
  };
  return with_rewritten_rows(p, round_up(p.n, kRotated), control, rewrite, use);
}

}  // namespace
}  // namespace xplinear
