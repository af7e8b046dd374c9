// AVX-512 F, BW, DQ and VL. simd.hpp says what each name means.
#pragma once

#include "isa/bytes.hpp"
#include "isa/x86.hpp"

namespace xplinear {
namespace {

constexpr int kVectorBytes = 64, kRegisters = 32;
constexpr bool kMultipliesPairs = true;

constexpr Index kOnePassRows = 6, kUnsplitRows = 8;

using F32 = Vector<float, kVectorBytes>;
using F64 = Vector<double, kVectorBytes>;
using U32 = Vector<std::uint32_t, kVectorBytes>;

XPLINEAR_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
XPLINEAR_INLINE F64 fma(F64 a, F64 b, F64 c) { return _mm512_fmadd_pd(a, b, c); }
XPLINEAR_INLINE F32 load_f16(const void* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
XPLINEAR_INLINE U32 load_u16(const void* p) { return (U32)_mm512_cvtepu16_epi32(read<__m256i>(p)); }
XPLINEAR_INLINE F32 load_i8(const void* p) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(p)));
}
XPLINEAR_INLINE void store_f16(void* p, F32 v) { write(p, _mm512_cvtps_ph(v, 0)); }
XPLINEAR_INLINE void store_u16(void* p, U32 v) { write(p, _mm512_cvtepi32_epi16((__m512i)v)); }
XPLINEAR_INLINE F32 load_bytes(const void* p, Index bytes) {
  return (F32)_mm512_maskz_loadu_epi8((1ull << bytes) - 1, p);
}
XPLINEAR_INLINE void store_bytes(void* p, F32 v, Index bytes) {
  _mm512_mask_storeu_epi8(p, (1ull << bytes) - 1, (__m512i)v);
}
XPLINEAR_INLINE F32 load_pieces(const char* p, Index stride) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(load_two_pieces(p, stride)),
                            load_two_pieces(p + 2 * stride, stride), 1);
}
XPLINEAR_INLINE float load_one_f16(const void* p) { return _cvtsh_ss(read<std::uint16_t>(p)); }

XPLINEAR_INLINE void store_i8(void* p, U32 v) { write(p, _mm512_cvtepi32_epi8((__m512i)v)); }
XPLINEAR_INLINE U32 repeat_table(const void* p) {
  return (U32)_mm512_broadcast_i32x4(read<__m128i>(p));
}
XPLINEAR_INLINE U32 look_up(U32 table, U32 nibbles) {
  return (U32)_mm512_shuffle_epi8((__m512i)table, (__m512i)nibbles);
}
XPLINEAR_INLINE U32 dot_pairs(U32 levels, U32 inputs) {
  return (U32)_mm512_maddubs_epi16((__m512i)levels, (__m512i)inputs);
}
XPLINEAR_INLINE U32 add_halves(U32 v) {
  return (U32)_mm512_madd_epi16((__m512i)v, (__m512i)(U32{} + 0x10001));
}

template <class V>
XPLINEAR_INLINE void accumulate(V& sum, V a, V b) {
  sum = fma(a, b, sum);
}

// In assembly, so that nothing else in this build can come to need AVX512-BF16.
template <class V>
XPLINEAR_INLINE V fma_pairs(V a, V b, V sum) {
#if defined(XPLINEAR_EMULATED)
  return emulated::dpbf16_ps(sum, a, b);
#else
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#endif
}

}  // namespace
}  // namespace xplinear
