// The encoder of `freeze("int4")`, whose values are Q4_0's blocks.
#pragma once

#include "runtime/types.hpp"

namespace xplinear {

// One row, as FormatInfo's `encode_row`.
bool encode_int4(const float* weights, Index n, char* const* items);

}  // namespace xplinear
