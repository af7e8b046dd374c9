// Which tile serves a product, and how the product is cut into blocks. Only the choice of tile and
// of the chain length changes a result's bits, and neither depends on the number of threads.
#pragma once

#include "jobs.hpp"
#include "tiles.hpp"

namespace xplinear {
namespace {

#ifdef TUNE
}}
#include <cstdlib>
namespace xplinear { namespace {
inline Index knob(const char* name, Index value) { const char* s = getenv(name); return s ? atoll(s) : value; }
#define KNOB(name, value) knob(#name, value)
#else
#define KNOB(name, value) (value)
#endif

enum class Path {
  dot,       // dot tiles on the rows of W
  streamed,  // panel tiles on packed weights
  in_place,  // panel tiles on the rows of a W of shape (n, m)
  staged,    // panel tiles on a block that is widened or packed into scratch first
};

struct Blocking {
  Path path;
  Index rows, columns, depth;  // of a block; a task is one block of rows and columns
  double work;
};

// Rows that are staged, multiplied and finished together: whole tiles of 6 or 8, whose sums for
// one panel fit the L1 cache.
constexpr Index kStrip = 48;

template <class T>
Path choose_path(const Product& p) {
  const Type type = p.w.type;
  if (!tiles_read<T>(type)) return Path::staged;
  // Widening again for each tile of rows costs more than a trip through scratch.
  if (p.packed) return type == kTypeOf<T> || p.rows <= KNOB(WIDEN, 24) ? Path::streamed : Path::staged;
  if (p.w.step == size_of(type)) {
    // In vector FMAs: a dot tile pays for each sum across lanes, a panel tile for packing.
    const double rows = p.rows, vectors = ceil_div(p.n, kLanes<T>);
    const double dot = rows * round_up(p.m, kDotColumns) * (1.05 * vectors + 3);
    const double panel = (rows + KNOB(PACK, 8)) * ceil_div(p.m, kLanes<T>) * p.n;
    return dot < panel ? Path::dot : Path::staged;
  }
  const bool outputs_adjoin = p.w.rows.stride[0] == size_of(type);
  return outputs_adjoin && p.rows <= KNOB(INPLACE, 12) ? Path::in_place : Path::staged;
}

template <class T>
Blocking choose_blocking(const Product& p, const Control& control) {
  constexpr Index size = sizeof(T);
  const Path path = choose_path<T>(p);
  // Reading a vector of weights or inputs from afar takes as long as several FMAs, and so does
  // finishing a vector of outputs.
  const double rows = p.rows, vectors = ceil_div(p.m, kLanes<T>);
  const double finishing = p.activation > Activation::relu ? 24 : 6;
  const double work =
      p.batches * (vectors * (p.n * (rows + 3) + rows * finishing) + rows * p.n * 3 / kLanes<T>);

  Index most_rows, most_columns, depth, column_unit = kPanel, least_rows = kStrip;
  const bool few_rows = p.rows <= KNOB(FEW, 192);
  if (path == Path::dot) {
    // A block of weights, and the next that is being fetched, are a small part of the L2 cache.
    depth = smaller(larger(p.n, 1), 16384);
    column_unit = 16;
    most_rows = p.m <= column_unit ? 8 * kStrip : 2 * kStrip;
    most_columns = clamped(KNOB(DOTB, 96) * 1024 / size / depth, column_unit, 512);
    least_rows = 2 * kDotRows;
  } else if (path == Path::in_place) {
    // Long runs of a few rows of W at a time, which the CPU's prefetcher can follow.
    const bool narrow = p.m * size_of(p.w.type) <= 512;
    depth = narrow ? 4 * kChain : KNOB(IPD, 16);
    most_rows = kStrip;
    most_columns = KNOB(IPC, 4096);
  } else {
    // The block of weights takes up to half of a small L2 cache. With few rows X stays there too.
    const Index bytes = (few_rows ? KNOB(FEWB, 128) : KNOB(MANYB, 384)) * 1024;
    const Index narrowest = smaller(few_rows ? kPanel : KNOB(NARROW, 128), round_up(p.m, kPanel));
    depth = p.n * narrowest * size <= bytes ? larger(p.n, 1)
                                            : even_block(p.n, bytes / size / narrowest, kChain);
    most_columns = clamped(bytes / size / depth / kPanel * kPanel, kPanel, 1024);
    // Packing is repeated for each block of rows, so it wants tall ones.
    most_rows = path == Path::staged ? KNOB(MC, 1056) : KNOB(MCF, 1056);
    least_rows = path == Path::staged ? 2 * kStrip : kStrip / 2;
  }

  Blocking blocking{path, even_block(p.rows, most_rows, p.rows > most_rows ? 24 : 1),
                    even_block(p.m, most_columns, column_unit), depth, work};
  // Several tasks for each thread even out their speeds. Columns are cut first: that repeats no
  // packing.
  const Index threads = threads_for(work, control);
  if (threads == 1) return blocking;
  const Index wanted = ceil_div(threads * (path == Path::in_place ? 1 : KNOB(TASKS, 8)), p.batches);
  const Index row_blocks = ceil_div(p.rows, blocking.rows);
  if (row_blocks * ceil_div(p.m, blocking.columns) < wanted)
    blocking.columns = round_up(ceil_div(p.m, ceil_div(wanted, row_blocks)), column_unit);
  const Index column_blocks = ceil_div(p.m, blocking.columns);
  if (row_blocks * column_blocks < wanted && p.rows > least_rows) {
    const Index even = ceil_div(p.rows, ceil_div(wanted, column_blocks));
    blocking.rows = even_block(p.rows, larger(even, least_rows), 6);
  }
  return blocking;
}

}  // namespace
}  // namespace xplinear
