// The numbers that choose between ways to compute, each with its reason.
#pragma once

#include "runtime/machine.hpp"

namespace xplinear {

// ---- Threads. Work is in the unit of runtime/work.hpp.

// A thread is worth calling for about 4 µs of work.
constexpr double kWorkForAThread = 24e3;
// A job of less than about 10 ms does not look out for interrupts.
constexpr double kLongWork = 64e6;
// Several tasks for each thread even out their speeds.
constexpr Index kTasksEach = 8;

// ---- Caches. These change only the speed, and never a result's bits.

// Where the system does not tell, the size that the blocks were tuned for.
static inline Index l2_bytes() {
  return kMachine.l2_bytes >= 256 << 10 ? kMachine.l2_bytes : 1 << 20;
}

// Bytes that are still in the L3 cache at their next use. Other cores and operands want the other
// half, and a guest is told of the whole of a cache that it shares with other guests.
static inline Index surely_cached_bytes() {
  constexpr Index kGuestsShare = 16 << 20, kUnknown = 4 << 20;
  const Index half = kMachine.l3_bytes ? kMachine.l3_bytes / 2 : kUnknown;
  return kMachine.is_virtual ? smaller(half, kGuestsShare) : half;
}

// Bytes beyond which nothing is left in a cache. Below 16 MiB even a small L3 keeps a useful part
// of weights that are read in alternate directions.
static inline Index perhaps_cached_bytes() { return larger(surely_cached_bytes(), 16 << 20); }

// ---- Blocks of the integer path, which change only the speed.

// Rounded rows take under half the L2 cache. With 144 of them, fetching the weights anew for each
// block is hidden, and with under 24 it shows so much that they may take 4 MiB.
static inline Index most_rounded_rows(Index row_bytes) {
  return clamped(l2_bytes() * 2 / 5 / row_bytes, clamped((4 << 20) / row_bytes, 1, 24), 144);
}
// A block of weights lies there beside them and beside the next block.
static inline Index integer_block_bytes() { return l2_bytes() / 6; }
// A thread with rows of its own reads all the weights, and one without rounds all the rows, which
// takes as long as about 100 outputs do.
static inline Index least_own_rows(Index outputs) { return clamped(outputs / 16, 12, 96); }
// Up to here the result stays in a cache, and the smallest blocks waste the least fetching.
constexpr Index kMostRowsByPairs = 96;
// From here on, widening levels to bytes once beats decoding them in every tile.
constexpr Index kLeastRowsToWiden = 9;
// Rows that share one widening. Their sums still fit an L1 cache beside the levels.
constexpr Index kGroupedStrip = 72;

// ---- Paths. These fix a result's bits, so they never depend on the caches or the threads.

// Up to here a row of weights is at most four pieces of 16 bytes, which short tiles transpose.
constexpr Index kMostShortInputs = 16;
// Up to here attention keeps keys in the lanes, which so few queries would leave empty.
constexpr Index kFewQueries = 6;

}  // namespace xplinear
