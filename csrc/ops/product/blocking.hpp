// How a product is cut into blocks. Only the path changes a result's bits, and it does not depend
// on the number of threads.
#pragma once

#include "ops/jobs.hpp"
#include "runtime/calls.hpp"
#include "runtime/work.hpp"
#include "tiles/activations.hpp"
#include "tiles/tile.hpp"

namespace xplinear {
namespace {

struct Blocking {
  Index rows, columns, depth;  // of a block; a task is one block of rows and columns
};

// The sizes between which a path's blocks are efficient.
struct BlockLimits {
  Index least_rows, most_rows, column_unit, most_columns, depth;
  Index most_tasks_each = kTasksEach;  // for a thread
};

template <class T>
constexpr Index elements_in(Index bytes) {
  return bytes / Index{sizeof(T)};
}

// Rows that are staged, multiplied and finished together: whole tiles of 6 or 8, whose sums for
// one panel fit the L1 cache.
constexpr Index kStrip = 48;
// Chains are added up over this many inputs, and those sums in turn, so that a very long product
// keeps its digits. No block is deeper, which also bounds its buffers and the wait for an
// interrupt.
constexpr Index kFold = 64 * kChain;

template <class T>
double estimate_work(const Product& p, bool fills_lanes) {
  const int cost = Activations::info(p.activation).cost;
  return p.batches * product_work(p.rows, p.n, p.m, kLanes<T>, cost, fills_lanes);
}

// The rows of a block, in whole `units` and from `least` to about twice that, with which the
// busiest thread is done soonest, where each block of rows makes `across` tasks.
XPLINEAR_ONE_COPY Index evenest_rows(Index rows, Index least, Index unit, Index across,
                                     Index threads) {
  Index best = rows, soonest = INT64_MAX;
  for (Index blocks = ceil_div(rows, least), tried = 0; blocks > 0 && tried < 8;
       --blocks, ++tried) {
    const Index each = smaller(round_up(ceil_div(rows, blocks), unit), rows);
    const Index time = ceil_div(ceil_div(rows, each) * across, threads) * each;
    if (each > 2 * least) break;
    if (time < soonest) best = each, soonest = time;
  }
  return best;
}

XPLINEAR_ONE_COPY Blocking choose_blocking(const Product& p, const BlockLimits& limits, double work,
                                           const Control& control) {
  const Index most_rows =
      p.adaptation ? smaller(limits.most_rows, most_adapted_rows(p.n)) : limits.most_rows;
  Blocking blocking{even_block(p.rows, most_rows, p.rows > most_rows && most_rows >= 24 ? 24 : 1),
                    even_block(p.m, limits.most_columns, limits.column_unit),
                    smaller(limits.depth, kFold)};
  const Index threads = threads_for(work, control);
  if (threads == 1) return blocking;

  // Columns are cut first: that repeats no staging.
  const double affordable = work / threads / (2 * kWorkForAThread);
  const Index each =
      affordable < limits.most_tasks_each ? larger(Index(affordable), 1) : limits.most_tasks_each;
  const Index wanted = ceil_div(threads * each, p.batches);
  const Index row_blocks = ceil_div(p.rows, blocking.rows);
  Index cuts = larger(ceil_div(p.m, blocking.columns), ceil_div(wanted, row_blocks));
  if (p.batches * row_blocks == 1) cuts = round_up(cuts, threads);
  blocking.columns = round_up(ceil_div(p.m, cuts), limits.column_unit);
  const Index column_blocks = ceil_div(p.m, blocking.columns);
  if (row_blocks * column_blocks < wanted && p.rows > limits.least_rows) {
    const Index even = ceil_div(p.rows, ceil_div(wanted, column_blocks));
    blocking.rows = smaller(evenest_rows(p.rows, larger(even, limits.least_rows), 2,
                                         column_blocks * p.batches, threads),
                            blocking.rows);
  }
  return blocking;
}

}  // namespace
}  // namespace xplinear
