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
    Index stride = block.row_stride, bytes = columns * block.column_stride;
    if (stride == bytes) bytes *= rows, rows = 1;
    const Index lines = ceil_div(address % 64 + bytes, 64);
    parts_[count_++] = {address, address, stride, rows, lines, lines};
    lines_ += rows * lines;
  }

  // Shares all that was added among so many advances.
  void spread_over(Index advances) { pace_ = ceil_div(lines_, larger(advances, 1)); }

  XPLINEAR_INLINE void advance() {
    if (next_ == count_) return;
    Part& part = parts_[next_];
    std::uintptr_t address = part.address;
    Index left = part.left;
    for (Index wanted = pace_; wanted > 0;) {
      const Index run = smaller(wanted, left);
      wanted -= run, left -= run;
      _Pragma("GCC unroll 1") for (const std::uintptr_t end = address + 64 * run; address != end;
                                   address += 64)
          __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
      if (left) break;
      if (!--part.rows) return void(++next_);
      address = part.row += part.stride, left = part.lines;
    }
    part.address = address, part.left = left;
  }

 private:
  struct Part {
    std::uintptr_t row, address;
    Index stride, rows, lines, left;  // `left` counts the lines of the row from the address on
  };
  Part parts_[4];
  Index count_ = 0, next_ = 0, lines_ = 0, pace_ = 0;
};

}  // namespace
}  // namespace xplinear
