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

#include "isa/bytes.hpp"

namespace xplinear {
namespace {

#if defined(XPLINEAR_DOTS_QUADS)
constexpr bool kDotsQuads = true;
#else
constexpr bool kDotsQuads = false;
#endif
constexpr bool kDotsSignedLevels = false;

template <class V>
XPLINEAR_INLINE V in_register(V value) {
#if !defined(XPLINEAR_EMULATED)
  asm("" : "+v"(value));
#endif
  return value;
}

XPLINEAR_INLINE std::uint32_t nonzero_bytes(const void* p) {
  return ~_mm256_movemask_epi8(_mm256_cmpeq_epi8(read<__m256i>(p), __m256i{}));
}

XPLINEAR_INLINE __m256 load_two_pieces(const char* p, Index stride) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(read<__m128>(p)), read<__m128>(p + stride), 1);
}

}  // namespace
}  // namespace xplinear
