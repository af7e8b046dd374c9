// NEON with Arm's dot product, for the integer tiles alone.
#pragma once

#define XPLINEAR_DOTS_QUADS
#include "isa/neon.hpp"

namespace xplinear {
namespace {

XPLINEAR_INLINE void dot_quads(U32& sum, U32 levels, U32 inputs) {
  sum = (U32)vdotq_s32((int32x4_t)sum, (int8x16_t)levels, (int8x16_t)inputs);
}

}  // namespace
}  // namespace xplinear
