// A guess at where a product's weights are. Fetching ahead gains up to a third for those in main
// memory, and costs a tenth for those in the L3 cache.
#pragma once

#include "formats/table.hpp"
#include "runtime/bands.hpp"
#include "runtime/calls.hpp"
#include "runtime/thresholds.hpp"
#include "tiles/tile.hpp"

namespace xplinear {
namespace {

enum class Distance { cached, doubtful, far };

inline Index bytes_of_weights(const Product& p) {
  if (p.quantization) return packed_bytes(*p.quantization, p.m, p.n);
  const Part values = p.packed ? Formats::info(p.format).parts[0] : Part{"", size_of(p.w.type), 1};
  return p.batches * p.m * items_in_row(values, p.n) * values.item_bytes;
}

// By how much else has been multiplied since their last use, which this call becomes. A wrong
// guess, or a race, changes only the speed.
XPLINEAR_ONE_COPY Distance distance_of_weights(const Product& p) {
  using Count = std::uint64_t;
  constexpr Count kRemembered = 1021;
  static Count bytes_so_far, bytes_at_last_use[kRemembered];
  const Count bytes = bytes_of_weights(p);
  if (bytes < 1 << 16) return Distance::cached;
  Count* last_use =
      bytes_at_last_use + address_of(p.packed ? p.packed : p.w.data) / 64 % kRemembered;
  const Count now = __atomic_add_fetch(&bytes_so_far, bytes, __ATOMIC_RELAXED);
  const Count since = now - __atomic_exchange_n(last_use, now, __ATOMIC_RELAXED);
  if (since > Count(perhaps_cached_bytes())) return Distance::far;
  return since > Count(surely_cached_bytes()) ? Distance::doubtful : Distance::cached;
}

}  // namespace
}  // namespace xplinear
