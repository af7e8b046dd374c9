// The vector layer: all that differs between instruction sets.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "types.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#define XPLINEAR_INLINE inline __attribute__((always_inline))
#define XPLINEAR_UNROLL _Pragma("GCC unroll 32")

namespace xplinear {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#else
constexpr int kVectorBytes = 16, kRegisters = 32;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
constexpr Type kTypeOf = sizeof(T) == 4 ? Type::f32 : Type::f64;
// The unsigned integer as wide as T.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

template <class Value>
XPLINEAR_INLINE Value read(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
XPLINEAR_INLINE void write(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
XPLINEAR_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // subtracting 0 is exact for -0 too, so it compiles to nothing
}

// Keeps the compiler from loading a value again for each of its uses.
template <class V>
XPLINEAR_INLINE V in_register(V value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#endif
  return value;
}

using F32 = Vec<float>;
using F64 = Vec<double>;
using U32 = Vec<std::uint32_t>;

// Fewer bytes than a vector, in pieces of fixed sizes, which beats a call to memcpy.
XPLINEAR_INLINE void copy_short(void* to, const void* from, Index bytes) {
  Index done = 0;
  XPLINEAR_UNROLL
  for (int piece = kVectorBytes / 2; piece > 0; piece /= 2) {
    if (!(bytes & piece)) continue;
    std::memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, piece);
    done += piece;
  }
}

// Each set defines: a fused multiply-add; widening loads to float lanes; narrowing stores; and
// moves of a vector's first bytes that touch no memory beyond them.
#if defined(__AVX512F__)

XPLINEAR_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
XPLINEAR_INLINE F64 fma(F64 a, F64 b, F64 c) { return _mm512_fmadd_pd(a, b, c); }
// sum + the products of the two bfloat16 in each lane. In assembly, so that nothing else in this
// build can come to need AVX512-BF16.
XPLINEAR_INLINE F32 fma_pairs(F32 a, F32 b, F32 sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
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

#elif defined(__AVX2__)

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
  const Vec<int> lane{0, 1, 2, 3, 4, 5, 6, 7};
  const int words = static_cast<int>(bytes >> 2);
  const F32 v = _mm256_maskload_ps(static_cast<const float*>(p), (__m256i)(lane < words));
  if (!(bytes & 3)) return v;
  // Masks go no finer than four bytes.
  const auto* rest = static_cast<const std::uint8_t*>(p) + 4 * words;
  std::uint32_t word = bytes & 1 ? rest[bytes & 2] : 0;
  if (bytes & 2) word = word << 16 | read<std::uint16_t>(rest);
  return lane == words ? (F32)(U32{} + word) : v;
}
XPLINEAR_INLINE void store_bytes(void* p, F32 v, Index bytes) { copy_short(p, &v, bytes); }

#else

XPLINEAR_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
XPLINEAR_INLINE F64 fma(F64 a, F64 b, F64 c) { return vfmaq_f64(c, a, b); }
XPLINEAR_INLINE F32 load_f16(const void* p) { return vcvt_f32_f16(read<float16x4_t>(p)); }
XPLINEAR_INLINE U32 load_u16(const void* p) { return vmovl_u16(read<uint16x4_t>(p)); }
XPLINEAR_INLINE F32 load_i8(const void* p) {
  const int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(read<std::uint32_t>(p)));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}
XPLINEAR_INLINE void store_f16(void* p, F32 v) { write(p, vcvt_f16_f32(v)); }
XPLINEAR_INLINE void store_u16(void* p, U32 v) { write(p, vmovn_u32(v)); }
XPLINEAR_INLINE F32 load_bytes(const void* p, Index bytes) {
  F32 v{};
  copy_short(&v, p, bytes);
  return v;
}
XPLINEAR_INLINE void store_bytes(void* p, F32 v, Index bytes) { copy_short(p, &v, bytes); }

#endif

// sum += a · b, in the register that holds the sum. Left to itself, GCC moves a tile's sums from
// register to register, and with only 16 of them it then spills some.
template <class V>
XPLINEAR_INLINE void accumulate(V& sum, V a, V b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (std::is_same_v<V, F32>)
    asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  else
    asm("vfmadd231pd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum = fma(a, b, sum);
#endif
}

template <class T>
constexpr bool kHasPairs = kVectorBytes == 64 && sizeof(T) == 4;

template <class T, Type Stored>
XPLINEAR_INLINE T load_one(const char* p) {
  if constexpr (Stored == Type::f32) return read<float>(p);
  if constexpr (Stored == Type::f64) return static_cast<T>(read<double>(p));
  if constexpr (Stored == Type::i8 || Stored == Type::boolean) return read<std::int8_t>(p);
  if constexpr (Stored == Type::bf16) {
    const std::uint32_t bits = std::uint32_t{read<std::uint16_t>(p)} << 16;
    return read<float>(&bits);
  }
#if defined(__x86_64__)
  return _cvtsh_ss(read<std::uint16_t>(p));
#else
  return read<__fp16>(p);
#endif
}

// One vector of T from consecutive elements of another type.
template <class T, Type Stored = kTypeOf<T>>
XPLINEAR_INLINE Vec<T> load(const void* p) {
  constexpr bool single = sizeof(T) == 4;
  if constexpr (Stored == kTypeOf<T>) {
    return read<Vec<T>>(p);
  } else if constexpr (single && Stored == Type::f16) {
    return load_f16(p);
  } else if constexpr (single && Stored == Type::bf16) {
    return (F32)(load_u16(p) << 16);
  } else if constexpr (single && size_of(Stored) == 1) {
    return load_i8(p);
  } else {
    T lanes[kLanes<T>];
    for (int i = 0; i < kLanes<T>; ++i)
      lanes[i] = load_one<T, Stored>(static_cast<const char*>(p) + i * size_of(Stored));
    return read<Vec<T>>(lanes);
  }
}

// The same for fewer elements than lanes; the other lanes are 0.
template <class T, Type Stored = kTypeOf<T>>
XPLINEAR_INLINE Vec<T> load_first(const char* p, Index count) {
  if constexpr (size_of(Stored) <= Index{sizeof(T)}) {
    const F32 bytes = load_bytes(p, count * size_of(Stored));
    return load<T, Stored>(&bytes);
  } else {
    T lanes[kLanes<T>] = {};
    for (Index i = 0; i < count; ++i) lanes[i] = load_one<T, Stored>(p + i * size_of(Stored));
    return read<Vec<T>>(lanes);
  }
}

template <class T, Type Stored = kTypeOf<T>>
XPLINEAR_INLINE void store(void* p, Vec<T> v) {
  if constexpr (Stored == Type::f16) {
    store_f16(p, v);
  } else if constexpr (Stored == Type::bf16) {
    const U32 bits = (U32)v;
    const U32 nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    store_u16(p, v == v ? nearest_even : U32{} + 0x7fc0);
  } else {
    write(p, v);
  }
}

template <class T, Type Stored>
XPLINEAR_INLINE void store_first(void* p, Vec<T> v, Index count) {
  F32 bytes{};
  store<T, Stored>(&bytes, v);
  store_bytes(p, bytes, count * size_of(Stored));
}

// Of each pair of neighbouring runs of `Run` lanes: a's first (or second) run, then b's.
template <class T, int Run, bool Second, int... Lane>
XPLINEAR_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(
      a, b, (((Lane & Run) ? kLanes<T> + Lane - Run : Lane) + Second * Run)...);
#else
  return __builtin_shuffle(
      a, b, Vec<Bits<T>>{(((Lane & Run) ? kLanes<T> + Lane - Run : Lane) + Second * Run)...});
#endif
}

template <class T, int Run, bool Second>
XPLINEAR_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b) {
  return interleave<T, Run, Second>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

template <class T, int Run = 1>
XPLINEAR_INLINE void transpose(Vec<T>* square) {
  XPLINEAR_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i & Run) continue;
    const Vec<T> a = square[i], b = square[i + Run];
    square[i] = interleave<T, Run, false>(a, b);
    square[i + Run] = interleave<T, Run, true>(a, b);
  }
  if constexpr (2 * Run < kLanes<T>) transpose<T, 2 * Run>(square);
}

// Sums each of `Count` vectors across its lanes. The totals end up in the array's first lanes.
template <class T, int Count, int Run = 1>
XPLINEAR_INLINE void sum_across(Vec<T>* vectors) {
  XPLINEAR_UNROLL
  for (int i = 0; i < Count; i += 2) {
    const Vec<T> a = vectors[i], b = vectors[i + 1 < Count ? i + 1 : i];
    vectors[i / 2] = interleave<T, Run, false>(a, b) + interleave<T, Run, true>(a, b);
  }
  if constexpr (2 * Run < kLanes<T>) sum_across<T, (Count + 1) / 2, 2 * Run>(vectors);
}

// Calls `use` with a type whose `value` is the run-time `choice`, one of `Choices`.
template <auto First, auto... Choices, class Use>
XPLINEAR_INLINE void with_constant(decltype(First) choice, Use use) {
  if constexpr (sizeof...(Choices) > 0) {
    if (choice != First) return with_constant<Choices...>(choice, use);
  }
  use(std::integral_constant<decltype(First), First>{});
}

}  // namespace
}  // namespace xplinear
