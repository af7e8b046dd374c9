// AVX2 with FMA and F16C. simd.hpp says what each name means.
#pragma once

#include "isa/bytes.hpp"
#include "isa/x86.hpp"

namespace xplinear {
namespace {

constexpr int kVectorBytes = 32, kRegisters = 16;
constexpr bool kMultipliesPairs = false;

constexpr Index kOnePassRows = 1, kUnsplitRows = 6;

using F32 = Vector<float, kVectorBytes>;
using F64 = Vector<double, kVectorBytes>;
using U32 = Vector<std::uint32_t, kVectorBytes>;

XPLINEAR_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
XPLINEAR_INLINE F64 fma(F64 a, F64 b, F64 c) { return _mm256_fmadd_pd(a, b, c); }
XPLINEAR_INLINE F32 load_f16(const void* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
XPLINEAR_INLINE U32 load_u16(const void* p) { return (U32)_mm256_cvtepu16_epi32(read<__m128i>(p)); }
XPLINEAR_INLINE F32 load_i8(const void* p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<long long>(p))));
}
XPLINEAR_INLINE void store_f16(void* p, F32 v) { write(p, _mm256_cvtps_ph(v, 0)); }
XPLINEAR_INLINE void store_u16(void* p, U32 v) {
  const __m256i words = (__m256i)v;
  write(p, _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}
XPLINEAR_INLINE F32 load_bytes(const void* p, Index bytes) {
  const Vector<int, kVectorBytes> lane{0, 1, 2, 3, 4, 5, 6, 7};
  const int words = static_cast<int>(bytes >> 2);
  const F32 v = _mm256_maskload_ps(static_cast<const float*>(p), (__m256i)(lane < words));
  if (!(bytes & 3)) return v;
  // Masks go no finer than four bytes.
  const auto* rest = static_cast<const std::uint8_t*>(p) + 4 * words;
  std::uint32_t word = bytes & 1 ? rest[bytes & 2] : 0;
  if (bytes & 2) word = word << 16 | read<std::uint16_t>(rest);
  return lane == words ? (F32)(U32{} + word) : v;
}
XPLINEAR_INLINE void store_bytes(void* p, F32 v, Index bytes) {
  copy_short<kVectorBytes>(p, &v, bytes);
}
XPLINEAR_INLINE F32 load_pieces(const char* p, Index stride) { return load_two_pieces(p, stride); }
XPLINEAR_INLINE float load_one_f16(const void* p) { return _cvtsh_ss(read<std::uint16_t>(p)); }

XPLINEAR_INLINE void store_i8(void* p, U32 v) {
  const __m256i words = (__m256i)v;
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  write(p, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
}
XPLINEAR_INLINE U32 repeat_table(const void* p) {
  return (U32)_mm256_broadcastsi128_si256(read<__m128i>(p));
}
XPLINEAR_INLINE U32 look_up(U32 table, U32 nibbles) {
  return (U32)_mm256_shuffle_epi8((__m256i)table, (__m256i)nibbles);
}
XPLINEAR_INLINE U32 dot_pairs(U32 levels, U32 inputs) {
  return (U32)_mm256_maddubs_epi16((__m256i)levels, (__m256i)inputs);
}
XPLINEAR_INLINE U32 add_halves(U32 v) {
  return (U32)_mm256_madd_epi16((__m256i)v, (__m256i)(U32{} + 0x10001));
}

// Left to itself, GCC moves a tile's sums from register to register, and with only 16 of them it
// then spills some.
XPLINEAR_INLINE void accumulate(F32& sum, F32 a, F32 b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}
XPLINEAR_INLINE void accumulate(F64& sum, F64 a, F64 b) {
  asm("vfmadd231pd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

}  // namespace
}  // namespace xplinear
