// The intrinsics beyond AVX2 that csrc/isa uses, lane by lane, as Intel's guide defines them. The
// meson option `emulate` puts this before each kernel. One that is missing here fails to compile.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace emulated {
namespace {

typedef std::int8_t Int8x16 __attribute__((vector_size(16)));
typedef std::uint16_t Uint16x16 __attribute__((vector_size(32)));
typedef long long Half __attribute__((vector_size(32)));
typedef std::int32_t Int32x16 __attribute__((vector_size(64)));

// Calls, since inlining thousands of them would take the compiler minutes.
#define EMULATED __attribute__((noinline, unused))

EMULATED __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

EMULATED __m512d fmadd_pd(__m512d a, __m512d b, __m512d c) {
  for (int i = 0; i < 8; ++i) c[i] = __builtin_fma(a[i], b[i], c[i]);
  return c;
}

EMULATED __m512 cvtph_ps(__m256i halves) {
  __m512 floats{};
  for (int i = 0; i < 16; ++i) floats[i] = _cvtsh_ss(((Uint16x16)halves)[i]);
  return floats;
}

EMULATED __m256i cvtps_ph_to_nearest(__m512 floats) {
  Uint16x16 halves{};
  for (int i = 0; i < 16; ++i) halves[i] = _mm_cvtps_ph(_mm_set_ss(floats[i]), 0)[0] & 0xffff;
  return (__m256i)halves;
}

EMULATED __m512i maskz_loadu_epi8(std::uint64_t mask, const void* from) {
  char bytes[64] = {};
  for (int i = 0; i < 64; ++i)
    if (mask >> i & 1) bytes[i] = static_cast<const volatile char*>(from)[i];
  __m512i vector;
  std::memcpy(&vector, bytes, sizeof vector);
  return vector;
}

EMULATED void mask_storeu_epi8(void* to, std::uint64_t mask, __m512i vector) {
  for (int i = 0; i < 64; ++i)
    if (mask >> i & 1) static_cast<char*>(to)[i] = reinterpret_cast<const char*>(&vector)[i];
}

EMULATED __m512 with_half(__m512 vector, __m256 half, int position) {
  for (int i = 0; i < 8; ++i) vector[8 * position + i] = half[i];
  return vector;
}

// Subnormal numbers are not taken as zero here.
EMULATED __m512 dpbf16_ps(__m512 sum, __m512 a, __m512 b) {
  const auto upper = [](__m512 pairs) { return (__m512)((Int32x16)pairs & ~0xffff); };
  const auto lower = [](__m512 pairs) { return (__m512)((Int32x16)pairs << 16); };
  return fmadd_ps(lower(a), lower(b), fmadd_ps(upper(a), upper(b), sum));
}

template <class Lane, class Vector>
Lane lane_of(const Vector& vector, int lane) {
  Lane value;
  std::memcpy(&value, reinterpret_cast<const char*>(&vector) + lane * sizeof value, sizeof value);
  return value;
}

template <class Vector>
EMULATED Vector dpbusd(Vector sum, Vector unsigned_bytes, Vector signed_bytes) {
  for (unsigned i = 0; i < sizeof sum; ++i)
    sum[i / 4] += lane_of<std::uint8_t>(unsigned_bytes, i) * lane_of<std::int8_t>(signed_bytes, i);
  return sum;
}

template <class Vector>
EMULATED Vector dpwssd(Vector sum, Vector a, Vector b) {
  for (unsigned i = 0; i < sizeof sum / 2; ++i)
    sum[i / 2] += lane_of<std::int16_t>(a, i) * lane_of<std::int16_t>(b, i);
  return sum;
}

// For instructions that work within 128 bits: AVX2's own, on each half.
template <class Operation>
EMULATED __m512i by_halves(__m512i a, __m512i b, Operation operation) {
  const __m256i halves[] = {operation(lane_of<Half>(a, 0), lane_of<Half>(b, 0)),
                            operation(lane_of<Half>(a, 1), lane_of<Half>(b, 1))};
  std::memcpy(&a, halves, sizeof a);
  return a;
}

EMULATED __m512i broadcast_i32x4(__m128i quarter) {
  return __m512i{quarter[0], quarter[1], quarter[0], quarter[1],
                 quarter[0], quarter[1], quarter[0], quarter[1]};
}

}  // namespace
}  // namespace emulated

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_insertf32x8
#define _mm512_insertf32x8 emulated::with_half
#define _mm512_castps256_ps512(half) emulated::with_half(__m512{}, half, 0)
#define _mm512_fmadd_ps emulated::fmadd_ps
#define _mm512_fmadd_pd emulated::fmadd_pd
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph(floats, rounding) (emulated::cvtps_ph_to_nearest(floats))
#define _mm512_maskz_loadu_epi8 emulated::maskz_loadu_epi8
#define _mm512_mask_storeu_epi8 emulated::mask_storeu_epi8

#define EMULATED_CAST(vector, From, To) __builtin_convertvector((emulated::From)(vector), To)
#define _mm512_cvtepu16_epi32(v) ((__m512i)EMULATED_CAST(v, Uint16x16, emulated::Int32x16))
#define _mm512_cvtepi8_epi32(v) ((__m512i)EMULATED_CAST(v, Int8x16, emulated::Int32x16))
#define _mm512_cvtepi32_epi16(v) ((__m256i)EMULATED_CAST(v, Int32x16, emulated::Uint16x16))
#define _mm512_cvtepi32_ps(v) EMULATED_CAST(v, Int32x16, __m512)
#define _mm512_cvtepi32_epi8(v) ((__m128i)EMULATED_CAST(v, Int32x16, emulated::Int8x16))

#define EMULATED_BY_HALVES(name, a, b) \
  emulated::by_halves(a, b, [](__m256i x, __m256i y) { return _mm256_##name(x, y); })
#define _mm512_shuffle_epi8(a, b) EMULATED_BY_HALVES(shuffle_epi8, a, b)
#define _mm512_maddubs_epi16(a, b) EMULATED_BY_HALVES(maddubs_epi16, a, b)
#define _mm512_madd_epi16(a, b) EMULATED_BY_HALVES(madd_epi16, a, b)
#define _mm512_broadcast_i32x4 emulated::broadcast_i32x4
