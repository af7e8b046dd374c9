// The rotation of "int8_rotated": in each block, fixed signs and a Walsh-Hadamard transform.
#pragma once

#include "isa/simd.hpp"
#include "runtime/bands.hpp"

namespace xplinear {
namespace {

constexpr float sign_of(int input) { return __builtin_parity(input & input >> 3) ? -1 : 1; }

// The transform across vectors, in each lane.
template <int Count>
XPLINEAR_INLINE void hadamard(F32* v) {
  XPLINEAR_UNROLL
  for (int stage = 0; stage < __builtin_ctz(Count); ++stage) {
    XPLINEAR_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (i >> stage & 1) continue;
      const F32 a = v[i], b = v[i + (1 << stage)];
      v[i] = a + b, v[i + (1 << stage)] = a - b;
    }
  }
}

// The transform across the lanes of each vector, a stage at a time, which keeps the CPU busy.
template <int Count, int Run = 1, int... Lane>
XPLINEAR_INLINE void hadamard(F32* v, std::integer_sequence<int, Lane...> lanes) {
  XPLINEAR_UNROLL
  for (int i = 0; i < Count; ++i) {
#if defined(__clang__)
    const F32 partners = __builtin_shufflevector(v[i], v[i], (Lane ^ Run)...);
#else
    const F32 partners = __builtin_shuffle(v[i], U32{(Lane ^ Run)...});
#endif
    v[i] = fma(v[i], F32{(Lane & Run ? -1.0f : 1.0f)...}, partners);
  }
  if constexpr (2 * Run < kLanes<float>) hadamard<Count, 2 * Run>(v, lanes);
}

template <bool Shrinks, int... Input>
constexpr float kSigns[] = {sign_of(Input) / (Shrinks ? kRotated : 1)...};

template <bool Shrinks, int... Input>
constexpr const float* signs_of(std::integer_sequence<int, Input...>) {
  return kSigns<Shrinks, Input...>;
}

constexpr int kRotatedVectors = kRotated / kLanes<float>;

// H(signs · x), with the bits of the definition in Python. If it shrinks by kRotated, it cannot
// overflow.
template <int Blocks = 1, bool Shrinks = true>
XPLINEAR_INLINE void rotate(const float* x, F32* v) {
  constexpr int lanes = kLanes<float>, count = Blocks * kRotatedVectors;
  const float* signs = signs_of<Shrinks>(std::make_integer_sequence<int, kRotated>{});
  XPLINEAR_UNROLL
  for (int i = 0; i < count; ++i)
    v[i] = load<float>(x + i * lanes) * load<float>(signs + i * lanes % kRotated);
  hadamard<count>(v, std::make_integer_sequence<int, lanes>{});
  XPLINEAR_UNROLL
  for (int i = 0; i < count; i += kRotatedVectors) hadamard<kRotatedVectors>(v + i);
}

// signs · H(block), in place, for a vector of outputs with a row for each input.
XPLINEAR_ONE_COPY inline void rotate_back(float* block, Index stride) {
  constexpr int side = 8;
  static_assert(side * side == kRotated);
  F32 v[side];
  for (float* first = block; first < block + kRotated * stride; first += side * stride) {
    XPLINEAR_UNROLL
    for (int i = 0; i < side; ++i) v[i] = load<float>(first + i * stride);
    hadamard<side>(v);
    XPLINEAR_UNROLL
    for (int i = 0; i < side; ++i) write(first + i * stride, v[i]);
  }
  XPLINEAR_UNROLL
  for (int first = 0; first < side; ++first, block += stride) {
    XPLINEAR_UNROLL
    for (int i = 0; i < side; ++i) v[i] = load<float>(block + i * side * stride);
    hadamard<side>(v);
    XPLINEAR_UNROLL
    for (int i = 0; i < side; ++i)
      write(block + i * side * stride, v[i] * sign_of(first + i * side));
  }
}

// The same for a block of one output.
XPLINEAR_INLINE void rotate_back_in_a_row(float* block) {
  constexpr int lanes = kLanes<float>;
  const float* signs = signs_of<false>(std::make_integer_sequence<int, kRotated>{});
  F32 v[kRotatedVectors];
  XPLINEAR_UNROLL
  for (int i = 0; i < kRotatedVectors; ++i) v[i] = load<float>(block + i * lanes);
  hadamard<kRotatedVectors>(v, std::make_integer_sequence<int, lanes>{});
  hadamard<kRotatedVectors>(v);
  XPLINEAR_UNROLL
  for (int i = 0; i < kRotatedVectors; ++i)
    write(block + i * lanes, v[i] * load<float>(signs + i * lanes));
}

// One row, as FormatInfo's `encode_row`, and step for step as the definition does it.
inline bool encode_rotated(const float* weights, Index n, char* const* items) {
  using I32 = Vec<std::int32_t>;
  constexpr int lanes = kLanes<float>;
  for (Index k = 0; k < n; k += kChunk) {
    const Index inputs = smaller(kChunk, n - k), vectors = round_up(inputs, kRotated) / lanes;
    float run[kChunk] = {};
    std::memcpy(run, weights + k, inputs * sizeof(float));
    // As integers, magnitudes keep their order and NaN is the greatest.
    const auto peak_of = [](const void* values, Index count) {
      std::int32_t peak = 0;
      for (Index i = 0; i < count; ++i) {
        const auto size = read<std::int32_t>(static_cast<const float*>(values) + i) & 0x7fffffff;
        peak = size > peak ? size : peak;
      }
      return read<float>(&peak);
    };
    if (!(peak_of(run, kChunk) <= 0x1p127f)) return false;
    F32 rotated[kChunk / lanes];
    for (Index i = 0; i < vectors; i += kRotatedVectors) rotate(run + i * lanes, rotated + i);
    const float small = peak_of(rotated, vectors * lanes) * (1.0f / 127) / 128;
    const float spread = small * 8193, scale = (spread - (spread - small)) * 128;
    for (Index i = 0; i < vectors; ++i) {
      // Adding this rounds to a whole number.
      const F32 rounded = rotated[i] / (scale == 0 ? 1 : scale) + 0x1.8p23f - 0x1.8p23f;
      const I32 level = __builtin_convertvector(rounded, I32), most = I32{} + 127;
      store_i8(items[0] + k + i * lanes, (U32)(level < -most  ? -most
                                               : level > most ? most
                                                              : level));
    }
    write(items[1] + k / kChunk * sizeof scale, scale);
  }
  return true;
}

}  // namespace
}  // namespace xplinear
