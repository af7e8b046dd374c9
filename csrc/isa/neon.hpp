// 64-bit Arm's NEON. simd.hpp says what each name means.
#pragma once

#include <arm_neon.h>

#include "isa/bytes.hpp"

namespace xplinear {
namespace {

constexpr int kVectorBytes = 16, kRegisters = 32;
constexpr bool kMultipliesPairs = false;
constexpr bool kDotsQuads = true, kDotsSignedLevels = true;

// Chosen from the number of registers, and not yet tuned on hardware.
constexpr Index kOnePassRows = 6, kUnsplitRows = 8;

using F32 = Vector<float, kVectorBytes>;
using F64 = Vector<double, kVectorBytes>;
using U32 = Vector<std::uint32_t, kVectorBytes>;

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
  copy_short<kVectorBytes>(&v, p, bytes);
  return v;
}
XPLINEAR_INLINE void store_bytes(void* p, F32 v, Index bytes) {
  copy_short<kVectorBytes>(p, &v, bytes);
}
XPLINEAR_INLINE F32 load_pieces(const char* p, Index) { return read<F32>(p); }
XPLINEAR_INLINE float load_one_f16(const void* p) { return read<__fp16>(p); }

XPLINEAR_INLINE std::uint32_t nonzero_bytes(const void* p) {
  const auto bits = [p](int offset) {
    const uint8x16_t bytes = read<uint8x16_t>(static_cast<const char*>(p) + offset);
    return vtstq_u8(bytes, bytes) & (uint8x16_t)vdupq_n_u64(0x8040201008040201);
  };
  const uint8x16_t pairs = vpaddq_u8(bits(0), bits(16)), quads = vpaddq_u8(pairs, pairs);
  return ((U32)vpaddq_u8(quads, quads))[0];
}

XPLINEAR_INLINE void store_i8(void* p, U32 v) {
  const uint16x4_t halves = vmovn_u32(v);
  write(p, vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0));
}
XPLINEAR_INLINE U32 repeat_table(const void* p) { return read<U32>(p); }
XPLINEAR_INLINE U32 look_up(U32 table, U32 nibbles) {
  return (U32)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)nibbles);
}
#if !defined(XPLINEAR_DOTS_QUADS)
// No input is -128, so two products fit 16 bits.
XPLINEAR_INLINE void dot_quads(U32& sum, U32 levels, U32 inputs) {
  const int8x16_t a = (int8x16_t)levels, b = (int8x16_t)inputs;
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  sum = (U32)vpadalq_s16((int32x4_t)sum, pairs);
}
#endif

template <class V>
XPLINEAR_INLINE void accumulate(V& sum, V a, V b) {
  sum = fma(a, b, sum);
}

template <class V>
XPLINEAR_INLINE V in_register(V value) {
  return value;
}

}  // namespace
}  // namespace xplinear
