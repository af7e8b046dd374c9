// How a product is cut into blocks. Only the path changes a result's bits, and it does not depend
// on the number of threads.
#pragma once

#include "formats/table.hpp"
#include "ops/jobs.hpp"
#include "runtime/bands.hpp"
#include "runtime/caches.hpp"
#include "tiles/activations.hpp"
#include "tiles/tile.hpp"

namespace xplinear {
namespace {

struct Blocking {
  Index rows, columns, depth;  // of a block; a task is one block of rows and columns
  bool weights_are_far;
};

// The sizes between which a path's blocks are efficient.
struct BlockLimits {
  Index least_rows, most_rows, column_unit, most_columns, depth;
  Index most_tasks_each = 8;  // for a thread; several even out their speeds
};

template <class T>
constexpr Index kKiB = 1024 / sizeof(T);  // in elements

// The elements in `kib`, or in this share of the L2 cache if that is less.
template <class T>
Index within_l2(Index kib, Index divisor) {
  return smaller(kib, l2_cache_kib() / divisor) * kKiB<T>;
}

// Rows that are staged, multiplied and finished together: whole tiles of 6 or 8, whose sums for
// one panel fit the L1 cache.
constexpr Index kStrip = 48;
// What an L3 cache can be expected to keep.
constexpr Index kCacheBytes = 16 << 20;
// Chains are added up over this many inputs, and those sums in turn, so that a very long product
// keeps its digits. No block is deeper, which also bounds its buffers and the wait for an
// interrupt.
constexpr Index kFold = 64 * kChain;

inline Index bytes_of_weights(const Product& p) {
  if (p.quantization) return packed_bytes(*p.quantization, p.m, p.n);
  const Part values = p.packed ? Formats::info(p.format).parts[0] : Part{"", size_of(p.w.type), 1};
  return p.batches * p.m * items_in_row(values, p.n) * values.item_bytes;
}

// Whether the weights must come from main memory. Fetching ahead then gains up to a third, but it
// costs a tenth for those in the L3 cache. They are taken to be there if little else has been
// multiplied since their last use. A wrong guess, or a race, changes only the speed.
XPLINEAR_ONE_COPY bool weights_are_far(const Product& p) {
  using Count = std::uint64_t;
  constexpr Count kRemembered = 1021;
  static Count bytes_so_far, bytes_at_last_use[kRemembered];
  const Count bytes = bytes_of_weights(p);
  if (bytes < 1 << 16) return false;
  Count* last_use =
      bytes_at_last_use + address_of(p.packed ? p.packed : p.w.data) / 64 % kRemembered;
  const Count now = __atomic_add_fetch(&bytes_so_far, bytes, __ATOMIC_RELAXED);
  return now - __atomic_exchange_n(last_use, now, __ATOMIC_RELAXED) > Count{kCacheBytes};
}

// In vector FMAs. Reading a vector of weights or inputs from afar takes as long as three, and
// finishing a vector of outputs as several.
template <class T>
double estimate_work(const Product& p, bool fills_lanes) {
  const double rows = p.rows, vectors = ceil_div(p.m, kLanes<T>);
  const double multiplying = (fills_lanes ? double(p.m) / kLanes<T> : vectors) * p.n * (rows + 3);
  const double finishing = vectors * rows * (6 + Activations::info(p.activation).cost);
  return p.batches * (multiplying + finishing + rows * p.n * 3 / kLanes<T>);
}

XPLINEAR_ONE_COPY Blocking choose_blocking(const Product& p, const BlockLimits& limits, double work,
                                           bool far, const Control& control) {
  Blocking blocking{even_block(p.rows, limits.most_rows, p.rows > limits.most_rows ? 24 : 1),
                    even_block(p.m, limits.most_columns, limits.column_unit),
                    smaller(limits.depth, kFold), far};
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
    blocking.rows = even_block(p.rows, larger(even, limits.least_rows), 6);
  }
  return blocking;
}

}  // namespace
}  // namespace xplinear
