// Quantized weights by X rounded to 8 bits. The threads first round a few MiB of rows together,
// and then multiply blocks of those by one band of outputs after another.
#pragma once

#include <cstdlib>

#include "ops/product/blocking.hpp"
#include "ops/product/distance.hpp"
#include "runtime/integer_tiles.hpp"
#include "tiles/epilogue.hpp"

namespace xplinear {
namespace {

// Rows of X in blocks, each as BandProduct wants it.
struct RoundedRows {
  RoundedChunk* data;
  Index first, count, block_rows, chunks;

  Index blocks() const { return ceil_div(count, block_rows); }
  Index rows_in(Index block) const { return smaller(block_rows, count - block * block_rows); }
  RoundedChunk* start(Index block) const { return data + block * block_rows * chunks; }
};

class RoundingPlan {
 public:
  static constexpr const char* kName = "rounding";
  ScratchLayout scratch;
  Index tasks;

  RoundingPlan(const Product& p, const RoundedRows& to)
      : p_(p), to_(to), parts_(ceil_div(to.block_rows, kRows)) {
    tasks = to.blocks() * parts_ * ceil_div(to.chunks, kChunks);
    floats_ = scratch.reserve<float>(kRows * kChunk);
  }

  void perform(Index task, Worker& worker) const {
    const Index runs = ceil_div(to_.chunks, kChunks), part = task / runs, block = part / parts_;
    const Index row = part % parts_ * kRows, height = to_.rows_in(block);
    const Index rows = smaller(kRows, height - row), first = task % runs * kChunks;
    float* x = floats_.in(worker);
    for (Index chunk = first; rows > 0 && chunk < smaller(first + kChunks, to_.chunks); ++chunk) {
      const Index k = chunk * kChunk, inputs = smaller(kChunk, p_.n - k);
      const Index padded = round_up(inputs, kBlock);
      gather(p_.x, {0, to_.first + block * to_.block_rows + row, rows, k, inputs}, x, kChunk);
      for (Index r = 0; inputs < padded && r < rows; ++r)
        std::memset(x + r * kChunk + inputs, 0, (padded - inputs) * sizeof *x);
      p_.integer_tiles->round(*p_.quantization, x, rows, padded,
                              to_.start(block) + chunk * height + row);
    }
  }

 private:
  // Of a task. With this many rows, a transposed X is read in whole cache lines.
  static constexpr Index kRows = 16, kChunks = 8;

  const Product& p_;
  const RoundedRows& to_;
  const Index parts_;
  Buffer<float> floats_;
};

class IntegerPlan {
 public:
  static constexpr const char* kName = "integer";
  ScratchLayout scratch;
  Index tasks;

  IntegerPlan(const Product& p, const RoundedRows& x, Index columns)
      : p_(p), x_(x), columns_(columns), column_blocks_(ceil_div(p.m, columns)) {
    tasks = x.blocks() * column_blocks_;
    bias_is_one_row_ = !p.b.data || (p.b.rows.count == 1 && p.b.rows.stride[0] == 0);
    // One row's bands adjoin in the sums, and are finished together.
    finished_ = x.block_rows == 1 ? columns : kBand;
    sums_ = scratch.reserve<float>(x.block_rows * finished_);
    bias_ = scratch.reserve<float>(x.block_rows * finished_);
  }

  void perform(Index task, Worker& worker) const {
    const Index block = task / column_blocks_, rows = x_.rows_in(block);
    const Index row = x_.first + block * x_.block_rows;
    const Quantization& q = *p_.quantization;
    const Index first = task % column_blocks_ * columns_, end = smaller(first + columns_, p_.m);
    const Index bytes = band_bytes(q, p_.n);
    float *sums = sums_.in(worker), *bias = bias_.in(worker);
    for (Index column = first; column < end && !is_cancelled(worker); column += finished_) {
      const Index columns = smaller(finished_, end - column);
      for (Index left = 0; left < columns; left += kBand)
        p_.integer_tiles->multiply({q, p_.packed + (column + left) / kBand * bytes, p_.n, rows,
                                    x_.start(block), sums + left});
      gather(p_.b, {0, row, bias_is_one_row_ ? 1 : rows, column, columns}, bias, kBand);
      finish<float>({sums, kBand}, {bias, bias_is_one_row_ ? 0 : kBand}, p_.activation, p_.y,
                    p_.rows, p_.m, {0, row, rows, column, columns});
    }
  }

 private:
  const Product& p_;
  const RoundedRows& x_;
  const Index columns_, column_blocks_;
  Index finished_;
  bool bias_is_one_row_;
  Buffer<float> sums_, bias_;
};

inline bool takes_integers(const Product& p) {
  return p.integer_tiles && p.quantization && !p.is_transposed;
}

inline Outcome multiply_integers(const Product& p, const Control& control) {
  // A block of rounded rows should stay in an L2 cache, and a band's sums in the L1.
  constexpr Index kBlockBytes = 512 << 10, kMostBlockRows = 144, kBytesAtOnce = 4 << 20;
  const Index chunks = ceil_div(p.n, kChunk), row_bytes = larger(chunks, 1) * sizeof(RoundedChunk);
  const Index at_once = clamped(kBytesAtOnce / row_bytes, 1, p.rows);
  const Index most_rows = smaller(clamped(kBlockBytes / row_bytes, 24, kMostBlockRows), at_once);
  const double work = estimate_work<float>(p, false) / 2;
  const bool backwards =
      distance_of_weights(p) != Distance::far && p.rows <= 16 && next_direction();
  const Blocking blocking = choose_blocking(p, {24, most_rows, kBand, 1024, 0}, work, control);
  const Index block_rows = smaller(blocking.rows, at_once);
  const Index step = p.rows == at_once ? at_once : at_once - at_once % block_rows;

  // A few rows spare a short call the allocation.
  constexpr Index kLocalChunks = 32;
  alignas(kCacheLine) RoundedChunk local[kLocalChunks];
  const bool is_local = step * chunks <= kLocalChunks;
  void* memory = is_local ? local : std::aligned_alloc(kCacheLine, step * row_bytes);
  Outcome outcome{memory ? Status::done : Status::out_of_memory, IntegerPlan::kName};
  for (Index first = 0; first < p.rows && outcome.status == Status::done; first += step) {
    const RoundedRows x{static_cast<RoundedChunk*>(memory), first, smaller(step, p.rows - first),
                        block_rows, chunks};
    // Each launch may be too short to look out for interrupts itself.
    if (first > 0 && control.should_stop && control.should_stop(control.context))
      outcome.status = Status::interrupted;
    if (chunks > 0 && outcome.status == Status::done)
      outcome = launch(RoundingPlan(p, x), 2.0 * x.count * p.n, control);
    if (outcome.status == Status::done)
      outcome =
          launch(IntegerPlan(p, x, blocking.columns), work * x.count / p.rows, control, backwards);
  }
  if (!is_local) std::free(memory);
  return outcome;
}

}  // namespace
}  // namespace xplinear
