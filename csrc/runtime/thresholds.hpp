// The numbers that choose between ways to compute, each with its reason.
#pragma once

#include "platform/machine.hpp"
#include "runtime/types.hpp"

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

// Up to here X stays in the L2 cache and the weights pass by; beyond, the other way round.
constexpr Index kFewRows = 192;
// Tiles that read a quarter of a panel's width outrun the CPU's own prefetching, so they fetch even
// weights that were used lately, unless those fit the L2 cache.
constexpr Index kNarrowTilesInAPanel = 4;
// From here, fetches of the next weights are spread so thinly that they cost nothing.
constexpr Index kRowsThatHideFetching = 32;

// A block of weights takes well under half an L2 cache, and less where X stays there too. Larger
// caches gain nothing from larger blocks.
static inline Index panel_block_bytes(Index rows) {
  return rows <= kFewRows ? smaller(l2_bytes() / 4, 128 << 10) : smaller(l2_bytes() / 2, 384 << 10);
}
// A block for many rows is two panels wide, which halves the passes over X, if it is deep enough.
constexpr Index kBytesForTwoPanels = 384 << 10;
// Weights that dot tiles read again, and the next that are being fetched, take half an L2 cache.
static inline Index dot_block_bytes() { return smaller(l2_bytes() / 4, 256 << 10); }
// Weights that are read only once need no cache, and are cut only to share them among threads.
constexpr Index kStreamBytes = 4 << 20;
// Staged rows of X serve all of a thread's tasks in their block if they fit an L2 cache. Reading
// 1 MiB back from beyond a smaller one still beats staging them again.
constexpr Index kLeastStagedBytes = 1 << 20;
static inline Index most_staged_bytes() { return larger(l2_bytes() / 4 * 3, kLeastStagedBytes); }

// Adapted rows are always staged whole. Fewer than 192 would stage the weights too often.
static inline Index most_adapted_rows(Index n) {
  const Index bytes = 4 * larger(n, 1);
  return larger(most_staged_bytes() / 2 / bytes, clamped((4 << 20) / bytes, 1, 192));
}

// Rows up to which tiles decode weights in registers, given those of the format. Intel's cores
// decode on the ports that multiply. Streamed and staged weights give the same bits.
static inline Index most_streamed_rows(Index of_format) {
  return __builtin_strcmp(kMachine.vendor, "intel") ? of_format : of_format / 2;
}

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
// Rounding X once for all threads costs a wait, and reading from other cores' caches. That is
// repaid from so many inputs in all, where a thread would have fewer outputs for the rows that it
// rounds.
constexpr Index kLeastOwnOutputs = 384;
constexpr Index kLeastSharedInputs = 16 << 10;
// What a calling thread may keep for X that is rounded or paired for all the threads.
constexpr Index kMostSharedBytes = 8 << 20;
// Up to here the result stays in a cache, and the smallest blocks waste the least fetching.
constexpr Index kMostRowsByPairs = 96;
// From here on, widening levels to bytes once beats decoding them in every tile.
constexpr Index kLeastRowsToWiden = 9;
// Rows that share one widening. Their sums still fit an L1 cache beside the levels.
constexpr Index kGroupedStrip = 72;

// One stream from main memory gives an Intel core three quarters of what four do. On other CPUs
// this has not been measured.
static inline bool gains_from_several_streams() {
  return !__builtin_strcmp(kMachine.vendor, "intel");
}

// ---- Paths. These fix a result's bits, so they never depend on the caches or the threads.
// `python -m benchmarks.paths` lists the shapes where they choose badly.

// Up to here a row of weights is at most four pieces of 16 bytes, which short tiles transpose.
constexpr Index kMostShortInputs = 16;
// By the outputs, up to 4: the inputs from which full lanes repay the sums across them.
// One output with fewer gets the bits of short tiles.
constexpr Index kLeastNarrowInputs[] = {0, kMostShortInputs + 1, 4, 12, 16};
// The same for more outputs, whose quantized weights lie in rows.
constexpr Index kLeastInputsOfRows = 64;
// From here, the rows of an X that lies column by column fill enough lanes.
constexpr Index kLeastRowsByColumns = 16;
// Up to here, copying so many outputs' weights costs more than streaming X past them gains.
static constexpr Index most_rows_without_copy(Index m) { return larger(6, 2 * m * m); }

// Intel's instruction for pairs of bfloat16 is reported to be slower than widening them.
static inline bool gains_from_pairs() { return !__builtin_strcmp(kMachine.vendor, "amd"); }
// From here, multiplying pairs repays staging the weights as such. Dot tiles are the alternative
// for weights that must be transposed, and may take pairs themselves.
static constexpr Index least_paired_rows(bool transposes, bool dots_pairs) {
  return !transposes ? 10 : dots_pairs ? 20 : 14;
}
// Nor do few inputs, or fewer multiplications in all, repay laying out X.
constexpr Index kLeastPairedInputs = 16;
constexpr double kLeastPairedProducts = 4e6;

// From here, giving X the weights' rotation and balance costs little beside the product.
constexpr Index kLeastOutputsToAdaptInputs = 32;

// In vector FMAs. A dot tile loads more than a panel tile for each FMA, more still if every load
// of X crosses a cache line, and ends with a sum across lanes.
constexpr double kDotCost = 1.3, kSplitLoadCost = 0.35, kSumAcrossCost = 4;
// Staging weights takes as long as multiplying 10 rows by them, and a panel tile of one vector
// waits for its loads.
constexpr double kStagingRows = 10, kLeastPanelCost = 1.3;

// Rows up to which (n, m) weights are better read in place than staged. Row tiles move their sums
// at every pass, which tells most with few outputs, and least while they wait for memory.
static constexpr Index most_rows_in_place(Index n, Index m) {
  return n * m >= 1 << 20 ? 32 : m >= 64 ? 16 : 8;
}

// Up to here attention keeps keys in the lanes, which so few queries would leave empty.
constexpr Index kFewQueries = 6;

}  // namespace xplinear
