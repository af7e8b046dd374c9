// The quantized formats as callers give them, and moving their rows into and out of the layout.
#pragma once

#include "runtime/bands.hpp"
#include "runtime/calls.hpp"

namespace xplinear {

struct Piece;

// GGUF's blocks, or the affine formats' levels with their scales and offsets beside them.
struct QuantizedKind {
  const char* name;
  Quantization layout;
  Index block_inputs, block_bytes;
  void (*pack)(std::uint8_t* blocks, Index count, Piece&);
  void (*unpack)(std::uint8_t* blocks, Index count, Piece&);
};

constexpr int kQuantizedKindCount = 16;
extern const QuantizedKind kQuantizedKinds[kQuantizedKindCount];

static constexpr bool is_affine(const QuantizedKind& kind) {
  return kind.layout.scaling == Scaling::single && !kind.layout.is_rotated;
}

// Whether the caller holds the scales in a part of their own, and not in blocks.
static constexpr bool has_part_of_scales(const QuantizedKind& kind) {
  return kind.layout.scaling == Scaling::single;
}

// All 0 for a format that is not affine.
struct AffineParameters {
  Index group, zero, has_offsets;
};

struct QuantizedFormat {
  const QuantizedKind* kind;
  Quantization layout;
  Index group;  // the inputs that share a scale in an affine format's parts
};

// False if the parameters do not suit the kind and rows of n inputs.
bool resolve(const QuantizedKind&, const AffineParameters&, Index n, QuantizedFormat&);

// The parts are the values in bytes and, where they have a part, float32 scales and any offsets.
Status pack_quantized(const QuantizedFormat&, const Transfer&, const Control&);
Status unpack_quantized(const QuantizedFormat&, const Transfer&, const Control&);

}  // namespace xplinear
