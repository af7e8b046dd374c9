// Quantized weights by X rounded to 8 bits. A thread rounds a block of rows into its own L2 cache.
// A task takes each strip of those along a block of weights, so the result is written in long runs.
#pragma once

#include "ops/product/blocking.hpp"
#include "ops/product/distance.hpp"
#include "runtime/integer_tiles.hpp"
#include "tiles/epilogue.hpp"

namespace xplinear {
namespace {

class IntegerPlan {
 public:
  static constexpr const char* kName = "integer";
  ScratchLayout scratch;
  Index tasks;

  IntegerPlan(const Product& p, Index threads)
      : p_(p),
        q_(*p.quantization),
        method_(q_.is_rotated ? p.integer_tiles->rotated : p.integer_tiles->grouped),
        row_bytes_(ceil_div(p.n, kChunk) * method_.chunk_bytes),
        band_bytes_(band_bytes(q_, p.n)),
        rows_(block_rows(threads)),
        columns_(block_columns(threads)),
        column_blocks_(ceil_div(p.m, columns_)),
        bias_is_one_row_(!p.b.data || (p.b.rows.count == 1 && p.b.rows.stride[0] == 0)) {
    tasks = ceil_div(p.rows, rows_) * column_blocks_;
    const Index strip = smaller(rows_, method_.strip);
    rounded_ = scratch.reserve<char>(rows_ * row_bytes_);
    floats_ = scratch.reserve<float>(smaller(strip, kMostRoundedRows) * kChunk);
    sums_ = scratch.reserve<float>(strip * kPair);
    bias_ = scratch.reserve<float>(bias_is_one_row_ ? columns_ : strip * kPair);
  }

  void perform(Index task, Worker& worker) const {
    const Index block = task / column_blocks_, row = block * rows_;
    const Index column = task % column_blocks_ * columns_;
    const Region y{0, row, smaller(rows_, p_.rows - row), column, smaller(columns_, p_.m - column)};
    const bool is_rounded = std::exchange(worker.staged, block) == block;
    if (bias_is_one_row_) gather(p_.b, {0, 0, 1, y.column, y.columns}, bias_.in(worker), 0);

    // The strips share the fetching of the next task's weights.
    const Index next = column + columns_ < p_.m ? column + columns_ : 0;
    const Index share =
        task + 1 < tasks ? ceil_div(2 * band_bytes_, ceil_div(y.rows, method_.strip)) : 0;
    char* x = rounded_.in(worker);
    BandProduct product{q_,
                        {},
                        {},
                        p_.n,
                        {},
                        {},
                        sums_.in(worker),
                        {address_of(band_of(next)), share},
                        {},
                        {},
                        p_.m * size_of(p_.y.type)};
    for (Index done = 0, rows; done < y.rows && !is_cancelled(worker); done += rows) {
      product.rows = rows = next_strip(y.rows - done), product.x = x;
      const Region strip{0, row + done, rows, column, y.columns};
      if (!is_rounded) {
        round(strip, x, worker);
        product.second = rows_after(strip, y.rows - done - rows);
      }
      multiply(product, strip, rows == y.rows, worker);
      x += rows * row_bytes_;
    }
  }

 private:
  // Threads that share a block each round all of it, so they get rows of their own if they can.
  Index block_rows(Index threads) const {
    const Index most = most_rounded_rows(larger(row_bytes_, 1));
    const Index sharers = clamped(p_.rows / least_own_rows(p_.m), 1, threads);
    const Index blocks = round_up(ceil_div(p_.rows, most), sharers);
    return smaller(round_up(ceil_div(p_.rows, blocks), most > 1 ? 2 : 1), p_.rows);
  }

  Index block_columns(Index threads) const {
    if (method_.strip < rows_ && p_.rows <= kMostRowsByPairs) return kPair;
    const Index cuts = threads == 1 ? 1 : ceil_div(kTasksEach * threads, ceil_div(p_.rows, rows_));
    const Index cached = integer_block_bytes() / larger(band_bytes_, 1) * kBand;
    return even_block(p_.m, clamped(smaller(ceil_div(p_.m, cuts), cached), kPair, 2048), kPair);
  }

  // The last two share their rows evenly, as a very short one is slow.
  Index next_strip(Index left) const {
    const Index most = method_.strip;
    return left <= most ? left : left < 2 * most ? round_up(left / 2, 2) : most;
  }

  const char* band_of(Index column) const { return p_.packed + column / kBand * band_bytes_; }

  void round(const Region& strip, char* to, Worker& worker) const {
    for (Index first = 0; first < strip.rows; first += kMostRoundedRows) {
      const Index rows = smaller(kMostRoundedRows, strip.rows - first);
      for (Index k = 0; k < p_.n; k += kChunk)
        method_.round(q_,
                      floats_of({0, strip.row + first, rows, k, smaller(kChunk, p_.n - k)}, worker),
                      to + (k / kChunk * strip.rows + first) * method_.chunk_bytes);
    }
  }

  FloatRows floats_of(const Region& part, Worker& worker) const {
    const Index padded = whole_blocks(q_, part.columns);
    if (p_.x.rows.count == 1 && p_.x.step == 4 && padded == part.columns) {
      const Strided x = matrix_of(p_.x, 0).from(part.row, part.column);
      if (x.holds<float>())
        return {reinterpret_cast<const float*>(x.data), x.row_stride / 4, part.rows, padded};
    }
    float* copy = floats_.in(worker);
    gather(p_.x, part, copy, kChunk);
    for (Index row = 0; part.columns < padded && row < part.rows; ++row)
      std::memset(copy + row * kChunk + part.columns, 0, (padded - part.columns) * sizeof *copy);
    return {copy, kChunk, part.rows, padded};
  }

  // One pair's share of the next strip of X, if its rows adjoin.
  Fetch rows_after(const Region& strip, Index left) const {
    const Index bytes = p_.n * p_.x.step;
    if (p_.x.rows.count > 1 || p_.x.rows.stride[0] != bytes || p_.x.step != size_of(p_.x.type))
      return {};
    return {address_of(p_.x.data) + (strip.row + strip.rows) * bytes,
            next_strip(left) * bytes / ceil_div(strip.columns, kPair)};
  }

  XPLINEAR_INLINE void multiply(BandProduct& product, const Region& strip, bool is_lone,
                                Worker& worker) const {
    for (Index left = 0; left < strip.columns; left += kPair) {
      const Region y{0, strip.row, strip.rows, strip.column + left,
                     smaller(kPair, strip.columns - left)};
      product.band = band_of(y.column), product.next_band = y.columns > kBand ? band_bytes_ : 0;
      if (is_lone) {  // nothing else will read these weights, so they are fetched just in time
        product.first = {address_of(product.band) + method_.lead, method_.lead ? band_bytes_ : 0};
        product.second = {product.first.address + band_bytes_, product.first.bytes};
      }
      const Index next = left + kPair < strip.columns ? y.row * p_.m + y.column + kPair
                                                      : (y.row + y.rows) * p_.m + strip.column;
      product.result = address_of(p_.y.data) + next * size_of(p_.y.type);
      method_.multiply(product);
      product.first.address += product.first.bytes, product.second.address += product.second.bytes;

      Rows<float> bias{bias_.in(worker) + left, 0};
      if (!bias_is_one_row_) {
        bias = {bias_.in(worker), kPair};
        gather(p_.b, y, bias_.in(worker), kPair);
      }
      finish<float>({product.sums, kPair}, bias, p_.activation, p_.y, p_.rows, p_.m, y);
    }
  }

  const Product& p_;
  const Quantization& q_;
  const IntegerMethod& method_;
  const Index row_bytes_, band_bytes_;
  const Index rows_, columns_, column_blocks_;  // of a block
  const bool bias_is_one_row_;
  Buffer<char> rounded_;
  Buffer<float> floats_, sums_, bias_;
};

inline bool takes_integers(const Product& p) {
  return p.integer_tiles && p.quantization && !p.is_transposed;
}

inline Outcome multiply_integers(const Product& p, const Control& control) {
  const double work = estimate_work<float>(p, false) / 2;
  const bool backwards =
      distance_of_weights(p) != Distance::far && p.rows <= 16 && next_direction();
  return launch(IntegerPlan(p, threads_for(work, control)), work, control, backwards);
}

}  // namespace
}  // namespace xplinear
