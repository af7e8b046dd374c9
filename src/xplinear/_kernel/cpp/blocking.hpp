// Which tile serves a product, and how the product is cut into blocks. Only the choice of tile and
// of the chain length changes a result's bits, and neither depends on the number of threads.
#pragma once

#include "dot_tiles.hpp"
#include "jobs.hpp"
#include "row_tiles.hpp"

namespace xplinear {
namespace {

enum class Path {
  dot,       // dot tiles on a W of shape (m, n)
  narrow,    // dot tiles on X, for very few outputs
  streamed,  // panel tiles on packed weights
  in_place,  // row tiles on a W of shape (n, m)
  staged,    // panel tiles on a block that is widened or packed into scratch first
};

struct Blocking {
  Path path;
  Index rows, columns, depth;  // of a block; a task is one block of rows and columns
  double work;
  bool weights_are_far;
};

// Rows that are staged, multiplied and finished together: whole tiles of 6 or 8, whose sums for
// one panel fit the L1 cache.
constexpr Index kStrip = 48;
// Up to here X stays in the L2 cache and the weights pass by; beyond, the other way round.
constexpr Index kFewRows = 192;
// The rows that one tile carries across a whole panel, so that each weight is read only once.
constexpr Index kOnePassRows = kRegisters == 32 ? 6 : 1;
// The block of weights beside many rows. CPUs that stop at AVX2 tend to have smaller L2 caches.
constexpr Index kManyRowsKiB = kRegisters == 32 ? 384 : 256;
constexpr Index kLeastPanels = kRegisters == 32 ? 2 : 1;
// What an L3 cache can be expected to keep.
constexpr Index kCacheBytes = 16 << 20;
// Chains are added up over this many inputs, and those sums in turn, so that a very long product
// keeps its digits. No block is deeper, which also bounds its buffers and the wait for an
// interrupt.
constexpr Index kFold = 64 * kChain;

// Whether the weights must come from main memory. Fetching ahead then gains up to a third, but it
// costs a tenth for those in the L3 cache. They are taken to be there if little else has been
// multiplied since their last use. A wrong guess, or a race, changes only the speed.
inline bool weights_are_far(const Product& p) {
  using Count = std::uint64_t;
  constexpr Count kRemembered = 1021;
  static Count bytes_so_far, bytes_at_last_use[kRemembered];
  const Count bytes = Count(p.batches) * p.m * p.n * size_of(p.w.type);
  if (bytes < 1 << 16) return false;
  Count* last_use = bytes_at_last_use + address_of(p.w.data) / 64 % kRemembered;
  const Count now = __atomic_add_fetch(&bytes_so_far, bytes, __ATOMIC_RELAXED);
  return now - __atomic_exchange_n(last_use, now, __ATOMIC_RELAXED) > Count{kCacheBytes};
}

template <class T>
Path choose_path(const Product& p) {
  const Type type = p.w.type;
  if (p.packed) {
    // With many tiles of rows, widening for each costs more than a trip through scratch.
    const bool streams = type == kTypeOf<T> || p.rows <= (type == Type::i8 ? 32 : 128);
    return tiles_read<T>(type) && streams ? Path::streamed : Path::staged;
  }
  // A panel tile would leave most lanes empty, which matters once n repays the sums across lanes.
  const bool fits_registers = p.m <= 4 && dot_columns_at_once(p.m) == kDotColumns;
  if (fits_registers && p.n >= 16 * p.m * p.m && p.rows > kDotRows) return Path::narrow;
  if (!tiles_read<T>(type)) return Path::staged;
  if (p.w.step == size_of(type)) {
    // In vector FMAs: a dot tile pays for each sum across lanes and for long rows of X that leave
    // the cache, a panel tile for packing.
    const double rows = p.rows, vectors = ceil_div(p.n, kLanes<T>);
    const double dot =
        rows * round_up(p.m, kDotColumns) * ((p.n > 2048 ? 1.3 : 1.12) * vectors + 3);
    const double panel = (rows + 10) * ceil_div(p.m, kLanes<T>) * p.n;
    return dot < panel ? Path::dot : Path::staged;
  }
  const bool outputs_adjoin = p.w.rows.stride[0] == size_of(type);
  return outputs_adjoin && p.rows <= 32 ? Path::in_place : Path::staged;
}

// In vector FMAs. Reading a vector of weights or inputs from afar takes as long as three, and
// finishing a vector of outputs as several.
template <class T>
double estimate_work(const Product& p, Path path) {
  const double rows = p.rows, vectors = ceil_div(p.m, kLanes<T>);
  const bool fills_lanes = path == Path::dot || path == Path::narrow;
  const double multiplying = (fills_lanes ? double(p.m) / kLanes<T> : vectors) * p.n * (rows + 3);
  const double finishing = vectors * rows * (p.activation > Activation::relu ? 24 : 6);
  return p.batches * (multiplying + finishing + rows * p.n * 3 / kLanes<T>);
}

// The sizes between which a path's blocks are efficient.
struct BlockLimits {
  Index least_rows, most_rows, column_unit, most_columns, depth;
};

template <class T>
BlockLimits block_limits(const Product& p, Path path, bool far) {
  constexpr Index kKiB = 1024 / sizeof(T);  // in elements
  const Index deep = clamped(p.n, 1, kFold);
  if (path == Path::dot) {
    // Weights that are read again, and the next that are being fetched, take half an L2 cache.
    const Index weights = (dot_streams<T>(p.rows, deep) ? 1024 : 256) * kKiB;
    return {2 * kDotRows, (p.m <= 16 ? 8 : 2) * kStrip, 16, clamped(weights / deep, 16, 512), deep};
  }
  if (path == Path::narrow) {
    // Each task stages the weights anew, which is slow if that transposes them.
    const Index least_rows = p.w.step == size_of(p.w.type) ? 2 * kDotRows : kStrip;
    return {least_rows, 16 * kStrip, kDotRows, kDotRows, deep};
  }
  // Long runs of each row of weights, unless fetching them would push the sums out of the cache.
  if (path == Path::in_place)
    return {kStrip, kStrip, kPanel, p.rows > 2 && far ? 1024 : 8192, deep};

  // A block of weights takes well under half an L2 cache, and less where X stays there too. One
  // tile of rows reads them only once, so whole panels make the longest stream.
  const bool few = p.rows <= kFewRows, once = path == Path::streamed && p.rows <= kOnePassRows;
  const Index weights = (once ? 4096 : few ? 128 : kManyRowsKiB) * kKiB;
  const Index narrowest = few || p.m <= kPanel ? kPanel : kLeastPanels * kPanel;
  const Index depth =
      p.n * narrowest <= weights ? larger(p.n, 1) : even_block(p.n, weights / narrowest, kChain);
  // Staging is repeated for each block of rows, so it wants tall ones.
  return {path == Path::staged ? 2 * kStrip : kStrip / 2, 22 * kStrip, kPanel,
          clamped(weights / depth / kPanel * kPanel, kPanel, 1024), depth};
}

template <class T>
Blocking choose_blocking(const Product& p, const Control& control) {
  const Path path = choose_path<T>(p);
  const bool far = weights_are_far(p);
  const BlockLimits limits = block_limits<T>(p, path, far);
  Blocking blocking{path,
                    even_block(p.rows, limits.most_rows, p.rows > limits.most_rows ? 24 : 1),
                    even_block(p.m, limits.most_columns, limits.column_unit),
                    smaller(limits.depth, kFold),
                    estimate_work<T>(p, path),
                    far};
  const Index threads = threads_for(blocking.work, control);
  if (threads == 1) return blocking;

  // Up to eight tasks for each thread even out their speeds; row tiles need their long runs more.
  // Columns are cut first: that repeats no staging.
  const double affordable = blocking.work / threads / (2 * kWorkForAThread);
  const Index each = path == Path::in_place || affordable < 1 ? 1
                     : affordable < 8                         ? Index(affordable)
                                                              : 8;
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
