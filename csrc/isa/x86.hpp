// What the x86 sets share.
#pragma once

// GCC 12 warns of the undefined vectors in its own AVX-512 intrinsics (its bug 105593).
#pragma GCC diagnostic push
#if !defined(__clang__) && __GNUC__ == 12
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "runtime/types.hpp"

namespace xplinear {
namespace {

template <class V>
XPLINEAR_INLINE V in_register(V value) {
#if !defined(XPLINEAR_EMULATED)
  asm("" : "+v"(value));
#endif
  return value;
}

}  // namespace
}  // namespace xplinear
