// Packing for formats whose parts are stored item for item as they are given.
#pragma once

#include "runtime/packing.hpp"

namespace xplinear {

void pack_by_transposing(const FormatInfo&, const Transfer&);
void unpack_by_transposing(const FormatInfo&, const Transfer&);

}  // namespace xplinear
