// Compiled once for each instruction set; XPLINEAR_INTEGER_TILES names that set's table.

#include "tiles/integer/attention.hpp"
#include "tiles/integer/grouped.hpp"
#include "tiles/integer/rotated.hpp"

namespace xplinear {

extern const IntegerTiles XPLINEAR_INTEGER_TILES = {
    {sizeof(RoundedChunk), 1, kGroupedStrip / 3, kGroupedStrip, false, 0, round_grouped,
     multiply_grouped},
    {sizeof(RotatedChunk), kMostRoundedRows, kMostRotatedRows, kMostRotatedRows, true, kRotatedLead,
     round_rotated, multiply_rotated<>},
    kAttentionTiles};

}  // namespace xplinear
