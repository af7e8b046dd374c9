// A fresh result spends longer in page faults than in a short product, most of all where several
// threads take them at once.
#pragma once

#include <sys/mman.h>

#include "runtime/types.hpp"

namespace xplinear {

// Only advice, which changes no byte. NumPy asks for huge pages itself.
static inline void prepare_pages([[maybe_unused]] char* data, [[maybe_unused]] Index bytes,
                                 [[maybe_unused]] bool has_asked_for_huge_pages) {
#if defined(__linux__)
  constexpr Index kPage = 1 << 16;    // the largest that Linux has
  constexpr int kPopulateWrite = 23;  // from Linux 5.14; older ones refuse it
  if (bytes < 1 << 18) return;
  const Index skipped = -reinterpret_cast<std::intptr_t>(data) & (kPage - 1);
  data += skipped, bytes = (bytes - skipped) & -kPage;
  if (bytes >= 1 << 22) {
    if (!has_asked_for_huge_pages) madvise(data, bytes, MADV_HUGEPAGE);
    return;
  }
  // Memory that the allocator has used before is in place, and its end is the likeliest to be new.
  unsigned char is_resident = 1;
  mincore(data + bytes - kPage, 1, &is_resident);
  if (!(is_resident & 1)) madvise(data, bytes, kPopulateWrite);
#endif
}

}  // namespace xplinear
