// Fetches what the next task will read, a little between every two tiles. Short heads otherwise
// wait for memory a third of the time, since their rows are too short and too far apart for the CPU
// to foresee.
#pragma once

#include "tiles/gather.hpp"
#include "tiles/tile.hpp"

namespace xplinear {
namespace {

class Fetcher {
 public:
  void add(const Strided& block, Index rows, Index columns) {
    if (rows <= 0 || block.column_stride != size_of(block.type)) return;
    const std::uintptr_t address = address_of(block.data);
    const Index lines = ceil_div(address % 64 + columns * block.column_stride, 64);
    parts_[count_++] = {address, block.row_stride, rows, lines};
    lines_ += rows * lines;
  }

  // Shares all that was added among so many advances.
  void spread_over(Index advances) { pace_ = ceil_div(lines_, larger(advances, 1)); }

  XPLINEAR_INLINE void advance() {
    if (next_ == count_) return;
    Part& part = parts_[next_];
    std::uintptr_t address = part.address;
    Index rows = part.rows;
    for (Index left = pace_; left > 0 && rows > 0; left -= part.lines, --rows) {
      _Pragma("GCC unroll 1") for (Index line = 0; line < part.lines; ++line)
          __builtin_prefetch(reinterpret_cast<const void*>(address + 64 * line), 0, 2);
      address += part.stride;
    }
    part.address = address, part.rows = rows;
    next_ += rows == 0;
  }

 private:
  struct Part {
    std::uintptr_t address;
    Index stride, rows, lines;
  };
  Part parts_[4];
  Index count_ = 0, next_ = 0, lines_ = 0, pace_ = 0;
};

}  // namespace
}  // namespace xplinear
