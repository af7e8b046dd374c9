// The size of the cache that a block of weights must stay in.
#pragma once

#include <unistd.h>

#include "runtime/types.hpp"

namespace xplinear {

// One core's L2 cache. Where the system does not tell, the size that the blocks were tuned for.
static inline Index l2_cache_kib() {
#if defined(_SC_LEVEL2_CACHE_SIZE)
  static const Index kib = sysconf(_SC_LEVEL2_CACHE_SIZE) / 1024;
  if (kib >= 256) return kib;
#endif
  return 1024;
}

}  // namespace xplinear
