// The PTX operations that are more than one C expression.
#include <fenv.h>
#include <float.h>
#include <math.h>

#include "kernel.h"

void ptx_set_rounding(Rounding rounding) {
  static const int modes[] = {[ROUND_rn] = FE_TONEAREST,
                              [ROUND_rz] = FE_TOWARDZERO,
                              [ROUND_rm] = FE_DOWNWARD,
                              [ROUND_rp] = FE_UPWARD};
  fesetround(modes[rounding]);
}

f32 ptx_flush_f32(f32 x) { return fabsf(x) < FLT_MIN ? copysignf(0, x) : x; }
f64 ptx_flush_f64(f64 x) { return fabs(x) < DBL_MIN ? copysign(0, x) : x; }
f64 ptx_saturate(f64 x) { return x > 1 ? 1 : x > 0 ? x : 0; }

f64 ptx_from_bf16(u16 bits) { return (Register){.u32 = (u32)bits << 16}.f32; }

f64 ptx_from_f16(u16 bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  f64 magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                  : exponent == 0 ? fraction * 0x1p-24
                                  : (1024 + fraction) * 0x1p-25 * (1 << exponent);
  return bits >> 15 ? -magnitude : magnitude;
}

// To nearest even, in a 16-bit format with this many bits of fraction.
static u16 to_half(f64 x, int fraction_bits) {
  int exponent_bits = 15 - fraction_bits, lowest = 2 - (1 << (exponent_bits - 1));
  int sign = signbit(x) ? 0x8000 : 0, infinity = ((1 << exponent_bits) - 1) << fraction_bits;
  if (isnan(x)) return 0x7FFF;
  if (isinf(x)) return sign | infinity;
  int exponent = x == 0 || ilogb(x) < lowest ? lowest : ilogb(x);
  // The significand's leading one, and any carry from rounding, add to the exponent's field.
  int significand = rint(ldexp(fabs(x), fraction_bits - exponent));
  int magnitude = ((exponent - lowest) << fraction_bits) + significand;
  return sign | (magnitude < infinity ? magnitude : infinity);
}

u16 ptx_to_f16(f64 x) { return to_half(x, 10); }
u16 ptx_to_bf16(f64 x) { return to_half(x, 7); }

// PTX clamps where C leaves the result undefined.
u64 ptx_to_integer(f64 x, int width, int is_signed) {
  u64 highest = ~0ULL >> (64 - width + is_signed);
  s64 lowest = is_signed ? -(s64)highest - 1 : 0;
  if (isnan(x)) return width == 64 ? 1ULL << 63 : 0;
  if (x >= (f64)highest) return highest;
  if (x <= (f64)lowest) return lowest;
  return x < 0 ? (u64)(s64)x : (u64)x;
}

static u64 low_bits(int count) { return count < 64 ? (1ULL << count) - 1 : ~0ULL; }

u64 ptx_extract_bits(u64 x, u8 start, u8 length, int width, int is_signed) {
  if (length == 0) return 0;
  int end = start + length < width ? start + length : width;
  u64 fill = is_signed && (x >> (end - 1) & 1) ? ~0ULL : 0;
  if (start >= width) return fill;
  return (x >> start & low_bits(end - start)) | (fill & ~low_bits(end - start));
}

u64 ptx_insert_bits(u64 field, u64 x, u8 start, u8 length) {
  if (start >= 64) return x;
  u64 mask = low_bits(length) << start;
  return (x & ~mask) | (field << start & mask);
}

u32 ptx_permute_bytes(u32 low, u32 high, u32 selectors) {
  u64 bytes = (u64)high << 32 | low;
  u32 result = 0;
  for (int position = 0; position < 4; ++position) {
    u32 selector = selectors >> 4 * position, byte = bytes >> 8 * (selector & 7) & 255;
    if (selector & 8) byte = byte & 128 ? 255 : 0;  // its sign, repeated
    result |= byte << 8 * position;
  }
  return result;
}

// The lane that a shuffle reads, or -1 where that lies outside the lane's segment of the warp.
int ptx_shuffle_source(Shuffle mode, int lane, int offset, int bounds) {
  int segment_mask = bounds >> 8 & 31, first = lane & segment_mask;
  int limit = first | (bounds & 31 & ~segment_mask);
  offset &= 31;
  if (mode == SHUFFLE_up) return lane - offset >= limit ? lane - offset : -1;
  int source = mode == SHUFFLE_down   ? lane + offset
               : mode == SHUFFLE_bfly ? lane ^ offset
                                      : first | (offset & ~segment_mask);
  return source <= limit ? source : -1;
}
