// Compiled once: memory sets the pace, so the 16-byte vectors of every CPU are enough.
#include "formats/transposing.hpp"

#include <utility>

#include "isa/bytes.hpp"
#include "runtime/dispatch.hpp"

namespace xplinear {
namespace {

template <class Item>
constexpr int kSide = 16 / sizeof(Item);

// The lanes of a's and b's first (or second) halves, in turn.
template <class Item, bool Second, class Line, int... Lane>
XPLINEAR_INLINE Line zip(Line a, Line b, std::integer_sequence<int, Lane...>) {
  constexpr int side = kSide<Item>;
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Lane / 2 + Lane % 2 * side + Second * side / 2)...);
#else
  return __builtin_shuffle(a, b, Line{(Lane / 2 + Lane % 2 * side + Second * side / 2)...});
#endif
}

template <class Item>
XPLINEAR_INLINE void transpose_square(const char* from, Index from_stride, char* to,
                                      Index to_stride) {
  using Line = Vector<Item, 16>;
  constexpr int side = kSide<Item>;
  constexpr auto lanes = std::make_integer_sequence<int, side>{};
  Line lines[side], zipped[side];
  XPLINEAR_UNROLL
  for (int i = 0; i < side; ++i) lines[i] = read<Line>(from + i * from_stride);
  XPLINEAR_UNROLL
  for (int round = 0; round < __builtin_ctz(side); ++round) {
    XPLINEAR_UNROLL
    for (int i = 0; i < side / 2; ++i) {
      zipped[2 * i] = zip<Item, false>(lines[i], lines[i + side / 2], lanes);
      zipped[2 * i + 1] = zip<Item, true>(lines[i], lines[i + side / 2], lanes);
    }
    XPLINEAR_UNROLL
    for (int i = 0; i < side; ++i) lines[i] = zipped[i];
  }
  XPLINEAR_UNROLL
  for (int i = 0; i < side; ++i) write(to + i * to_stride, lines[i]);
}

// Moves a block of (rows, items) between a caller's rows and a panel, where it lies transposed.
template <class Item, bool Packing>
void move_block(const PartRows outside, char* panel, Index panel_stride, Index rows, Index items) {
  constexpr Index size = sizeof(Item), side = kSide<Item>;
  const auto at = [&](Index row, Index item) {
    return outside.data + row * outside.row_stride + item * outside.item_stride;
  };
  if (Packing && outside.row_stride == size) {
    for (Index item = 0; item < items; ++item)
      std::memcpy(panel + item * panel_stride, at(0, item), rows * size);
    return;
  }
  const Index square_rows = outside.item_stride == size ? rows - rows % side : 0;
  const Index square_items = items - items % side;
  for (Index row = 0; row < square_rows; row += side) {
    for (Index item = 0; item < square_items; item += side) {
      char* inside = panel + item * panel_stride + row * size;
      if constexpr (Packing)
        transpose_square<Item>(at(row, item), outside.row_stride, inside, panel_stride);
      else
        transpose_square<Item>(inside, panel_stride, at(row, item), outside.row_stride);
    }
  }
  for (Index row = 0; row < rows; ++row) {
    for (Index item = row < square_rows ? square_items : 0; item < items; ++item) {
      char* inside = panel + item * panel_stride + row * size;
      std::memcpy(Packing ? inside : at(row, item), Packing ? at(row, item) : inside, size);
    }
  }
}

template <class Item, bool Packing>
void move_part(const Part& part, char* start, const PartRows& outside, const Transfer& t) {
  constexpr Index size = sizeof(Item), block = 256 / size;  // 16 KiB of a panel: half an L1 cache
  const Index items = items_in_row(part, t.n);
  for (Index done = 0, rows; items > 0 && done < t.rows; done += rows) {
    const Index skipped = (t.first_row + done) % kPanel, first = t.first_row + done - skipped;
    const Index stride = smaller(kPanel, t.m - first) * size;
    char* panel = start + panel_offset(part, t.m, t.n, first, 0) + skipped * size;
    rows = smaller(kPanel - skipped, t.rows - done);
    for (Index item = 0; item < items; item += block) {
      char* corner = outside.data + done * outside.row_stride + item * outside.item_stride;
      move_block<Item, Packing>({corner, outside.row_stride, outside.item_stride},
                                panel + item * stride, stride, rows, smaller(block, items - item));
    }
  }
}

template <int Bytes>
using Unsigned =
    std::conditional_t<Bytes <= 2, std::conditional_t<Bytes == 1, std::uint8_t, std::uint16_t>,
                       std::conditional_t<Bytes == 4, std::uint32_t, std::uint64_t>>;

template <bool Packing>
void move_parts(const FormatInfo& format, const Transfer& transfer) {
  char* start = transfer.packed;
  for (int i = 0; i < format.part_count; ++i) {
    const Part& part = format.parts[i];
    with_constant<1, 2, 4, 8>(static_cast<int>(part.item_bytes), [&](auto bytes) {
      move_part<Unsigned<decltype(bytes)::value>, Packing>(part, start, transfer.parts[i],
                                                           transfer);
    });
    start += padded_bytes(part, transfer.m, transfer.n);
  }
}

}  // namespace

void pack_by_transposing(const FormatInfo& format, const Transfer& transfer) {
  move_parts<true>(format, transfer);
}

void unpack_by_transposing(const FormatInfo& format, const Transfer& transfer) {
  move_parts<false>(format, transfer);
}

}  // namespace xplinear
