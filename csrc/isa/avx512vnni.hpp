// AVX-512 with VNNI, for the integer tiles alone.
#pragma once

#define XPLINEAR_DOTS_QUADS
#define XPLINEAR_DOTS_LEVEL_PAIRS
#include "isa/avx512.hpp"

namespace xplinear {
namespace {

// In assembly, since GCC copies the sum around its intrinsic.
XPLINEAR_INLINE void dot_quads(U32& sum, U32 levels, U32 inputs) {
#if defined(XPLINEAR_EMULATED)
  sum = emulated::dpbusd(sum, levels, inputs);
#else
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(inputs));
#endif
}

XPLINEAR_INLINE void dot_level_pairs(U32& sum, U32 a, U32 b) {
#if defined(XPLINEAR_EMULATED)
  sum = emulated::dpwssd(sum, a, b);
#else
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
}

}  // namespace
}  // namespace xplinear
