// Ordering rows by an index. No instruction set's code may include this: the linker would share
// its copies of the standard library's templates.
#pragma once

#include <numeric>
#include <vector>

#include "runtime/types.hpp"

namespace xplinear {

// The positions of `keys`, which are below `limit`, by key and then by position. A pass for each
// few bits keeps the time in step with the keys' number, however large the limit.
static inline std::vector<Index> sorted_positions(const std::vector<Index>& keys, Index limit) {
  const Index count = keys.size();
  const int bits = count < 64 ? 4 : 8;
  const Index digits = Index{1} << bits;
  std::vector<Index> order(count), next(count);
  std::iota(order.begin(), order.end(), 0);
  for (int shift = 0; shift < 63 && (limit - 1) >> shift > 0; shift += bits) {
    Index starts[257] = {};
    for (const Index key : keys) ++starts[(key >> shift & (digits - 1)) + 1];
    std::partial_sum(starts, starts + digits, starts);
    for (const Index i : order) next[starts[keys[i] >> shift & (digits - 1)]++] = i;
    order.swap(next);
  }
  return order;
}

}  // namespace xplinear
