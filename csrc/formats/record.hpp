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
constexpr FormatInfo format_info(const char* name, const Part (&parts)[Count]) {
  static_assert(Count <= kMostParts);
  return {name, parts, Count, pack_by_transposing, unpack_by_transposing};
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

// The item of shared part `i` for the input and the output that lie this far beyond the cursor's.
template <class Format>
XPLINEAR_INLINE const char* shared_item(const PanelCursor& cursor, int i, Index k, Index column) {
  const Part& part = Format::parts[i + 1];
  return cursor.shared[i] + (k / part.inputs_per_item * cursor.width + column) * part.item_bytes;
}

template <class Format>
XPLINEAR_INLINE typename Format::Shared shared_at(const PanelCursor& cursor, Index k,
                                                  Index column) {
  const char* items[kMostParts - 1] = {};
  for (int i = 0; i + 1 < Format::info.part_count; ++i)
    items[i] = shared_item<Format>(cursor, i, k, column);
  return Format::load_shared(items);
}

}  // namespace
}  // namespace xplinear
