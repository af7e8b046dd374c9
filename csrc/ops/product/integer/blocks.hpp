// How the integer path cuts its products into blocks and strips. None of it changes a result's
// bits.
#pragma once

#include "ops/product/blocking.hpp"
#include "ops/product/integer/rounded_inputs.hpp"

namespace xplinear {
namespace {

// Some outputs of one product, or of a gate and the product after it.
struct OutputBlock {
  const Product* product;
  Index column, columns;
};

class IntegerBlocks {
 public:
  const JoinedProducts& all;
  const Product& first;
  const IntegerMethod& method;
  const Index band_bytes, weights_of_a_task;
  // Whether X is rounded first, once, since several threads would otherwise round the same rows.
  bool shares_rounding;
  Index rows, columns;  // of a block
  Index row_blocks, column_blocks = 0;

  IntegerBlocks(const JoinedProducts& all, Index threads)
      : all(all),
        first(*all.products),
        method(first.quantization->is_rotated ? first.integer_tiles->rotated
                                              : first.integer_tiles->grouped),
        band_bytes(xplinear::band_bytes(*first.quantization, first.n)),
        weights_of_a_task(all.is_gated ? 2 : 1),
        row_bytes_(ceil_div(first.n, kChunk) * method.chunk_bytes) {
    const Product* const end = all.products + (all.is_gated ? 1 : all.count);
    Index outputs = 0, widest = 0;
    for (const Product* p = all.products; p < end; ++p)
      outputs += p->m, widest = larger(widest, p->m);
    const Index owners =
        clamped(first.rows / least_own_rows(outputs * weights_of_a_task), 1, threads);
    shares_rounding =
        owners < threads && outputs * weights_of_a_task * owners < kLeastOwnOutputs * threads &&
        first.rows * first.n >= kLeastSharedInputs && rounded_bytes(first.rows) <= kMostSharedBytes;
    rows = shares_rounding ? shared_rows(outputs, threads) : own_rows(owners);
    row_blocks = ceil_div(first.rows, rows);
    columns = even_block(widest, most_columns(outputs, threads), kPair);
    for (const Product* p = all.products; p < end; ++p) column_blocks += ceil_div(p->m, columns);
  }

  OutputBlock outputs(Index block) const {
    const Product* p = all.products;
    Index column = block * columns;
    while (column >= p->m) column -= round_up(p++->m, columns);
    return {p, column, smaller(columns, p->m - column)};
  }

  const char* band_of(const Product& p, Index column) const {
    return p.packed + column / kBand * band_bytes;
  }

  // The last two share their rows evenly, as a very short one is slow.
  Index next_strip(Index left) const {
    const Index most = method.strip;
    return left <= most ? left : left < 2 * most ? round_up(left / 2, 2) : most;
  }

  Index rounded_bytes(Index count) const { return count * (row_bytes_ + Index{sizeof(RowTerms)}); }

  // `count` rows from `row` on, in memory of rounded_bytes(count).
  RoundedStrip part_of(char* memory, Index row, Index count) const {
    return {memory, reinterpret_cast<RowTerms*>(memory + count * row_bytes_), row, count};
  }

  // The strip that starts at `row`, in a block that stops at `end`.
  RoundedStrip strip_of(const RoundedStrip& whole, Index row, Index end) const {
    const Index skipped = row - whole.row;
    return {whole.levels + skipped * row_bytes_, whole.terms + skipped, row, next_strip(end - row)};
  }

  RoundedStrip strip_with(Index row, char* shared) const {
    Index start = row - row % rows;
    const Index end = smaller(start + rows, first.rows);
    while (start + next_strip(end - start) <= row) start += next_strip(end - start);
    return strip_of(part_of(shared, 0, first.rows), start, end);
  }

 private:
  // Whole tiles, if that leaves the blocks nearly even.
  Index rows_for(Index blocks) const {
    const Index even = ceil_div(first.rows, blocks), tiles = round_up(even, 6);
    return smaller((tiles - even) * 48 <= even ? tiles : round_up(even, even > 1 ? 2 : 1),
                   first.rows);
  }

  Index least_row_blocks() const {
    return ceil_div(first.rows, most_rounded_rows(larger(row_bytes_, 1)));
  }

  Index own_rows(Index owners) const { return rows_for(round_up(least_row_blocks(), owners)); }

  // Rows are cut only where the pairs of bands make too few tasks.
  Index shared_rows(Index outputs, Index threads) const {
    const Index wanted = ceil_div(kTasksEach * threads, ceil_div(outputs, kPair));
    const Index affordable = larger(first.rows / method.least_strip, 1);
    const Index even =
        ceil_div(first.rows, larger(least_row_blocks(), smaller(wanted, affordable)));
    return evenest_rows(first.rows, round_up(even, 6), even < 12 ? 6 : 2, ceil_div(outputs, kPair),
                        threads);
  }

  Index most_columns(Index outputs, Index threads) const {
    if (method.strip < rows && first.rows <= kMostRowsByPairs) return kPair;
    const Index cuts = threads == 1 ? 1 : ceil_div(kTasksEach * threads, row_blocks);
    const Index cached = integer_block_bytes() / larger(band_bytes * weights_of_a_task, 1) * kBand;
    const Index even = shares_rounding ? outputs / cuts / kPair * kPair : ceil_div(outputs, cuts);
    return clamped(smaller(even, cached), kPair, 2048);
  }

  const Index row_bytes_;
};

}  // namespace
}  // namespace xplinear
