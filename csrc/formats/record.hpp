// A weight format is a struct with these members.
//
//   parts               the values, then any parts that a group of inputs shares
//   info                from `format_info`, or with a pack and an unpack of its own
//   group               the inputs that share those parts: a divisor of 128 from 4 up, or
//   kUngrouped most_streamed_rows  beyond this many rows of X, decoding once into scratch beats
//   decoding in
//                       every tile
//   Decoded             float or double
//   Shared              what a vector of outputs keeps in registers through a group
//   load_shared(items)  loads it; items[i] points into part i + 1
//   decode(values, shared, position)   a vector of outputs' weights for one input, which is at
//                       `position` among the 1, 2 or 4 that an item of the values holds
#pragma once

#include "formats/transposing.hpp"
#include "isa/simd.hpp"

namespace xplinear {
namespace {

constexpr Index kUngrouped = 0;
constexpr Index kAnyRows = INT64_MAX;

template <int Count>
constexpr FormatInfo format_info(const char* name, const Part (&parts)[Count],
                                 decltype(FormatInfo::encode_row) encode_row = nullptr) {
  static_assert(Count <= kMostParts);
  return {name, parts, Count, pack_by_transposing, unpack_by_transposing, encode_row};
}

// A place in one panel of packed weights.
struct PanelCursor {
  const char* values;
  const char* shared[kMostParts - 1];
  Index width;  // the panel's outputs
};

// At input k, which starts a group, and output `first`, which starts a panel.
template <class Format>
XPLINEAR_INLINE PanelCursor locate_panel(const char* packed, Index m, Index n, Index first,
                                         Index k) {
  PanelCursor cursor{
      packed + panel_offset(Format::parts[0], m, n, first, k), {}, smaller(kPanel, m - first)};
  for (int i = 1; i < Format::info.part_count; ++i) {
    packed += padded_bytes(Format::parts[i - 1], m, n);
    cursor.shared[i - 1] = packed + panel_offset(Format::parts[i], m, n, first, k);
  }
  return cursor;
}

// The shared parts' items for one input and one output.
template <class Format>
struct SharedItems {
  static constexpr int count = Format::info.part_count - 1;
  const char* at[kMostParts - 1] = {};

  // Those that lie this far beyond the cursor's.
  XPLINEAR_INLINE SharedItems(const PanelCursor& cursor, std::uint64_t k, Index column) {
    for (int i = 0; i < count; ++i) {
      const Part& part = Format::parts[i + 1];
      const Index row = k / part.inputs_per_item;
      at[i] = cursor.shared[i] + (row * cursor.width + column) * part.item_bytes;
    }
  }

  // Loads a vector of outputs' items, and moves on to the next vector's.
  XPLINEAR_INLINE typename Format::Shared take() {
    const typename Format::Shared shared = Format::load_shared(at);
    for (int i = 0; i < count; ++i)
      at[i] += kLanes<typename Format::Decoded> * Format::parts[i + 1].item_bytes;
    return shared;
  }
};

}  // namespace
}  // namespace xplinear
