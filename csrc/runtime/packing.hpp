// How packed weights lie in their one buffer.
//
// A format has parts, such as values and scales. A part is a matrix of items, with a row for each
// output. It is stored in panels of kPanel outputs, each transposed to (items, kPanel), and the
// last as narrow as the outputs left. At least a cache line of zeros follows, so that tiles may
// load whole vectors, and then the next part.
#pragma once

#include "runtime/types.hpp"

namespace xplinear {

// Outputs in a panel: four AVX-512 vectors, and whole cache lines for items of any size.
constexpr Index kPanel = 64;
constexpr Index kCacheLine = 64;
constexpr int kMostParts = 4;
// Inputs under one scale in the format "int8".
constexpr Index kInt8Group = 32;

struct Part {
  const char* name;
  Index item_bytes;       // 1, 2, 4 or 8
  Index inputs_per_item;  // 2 for 4-bit values in bytes; the group's size for a scale
};

static constexpr Index items_in_row(const Part& part, Index n) {
  return ceil_div(n, part.inputs_per_item);
}

static constexpr Index padded_bytes(const Part& part, Index m, Index n) {
  return round_up(m * items_in_row(part, n) * part.item_bytes, kCacheLine) + kCacheLine;
}

// Bytes from a part's start to the item of input k in the panel that starts at output `first`.
static constexpr Index panel_offset(const Part& part, Index m, Index n, Index first, Index k) {
  const Index width = smaller(kPanel, m - first);
  return (first * items_in_row(part, n) + k / part.inputs_per_item * width) * part.item_bytes;
}

// The buffer of balanced weights ends with two runs of floats, each this long and padded with
// zeros: a multiplier and then a centre for each input. A weight is stored · multiplier + centre.
static constexpr Index balance_length(Index n) { return round_up(n, 64); }
static constexpr Index balance_bytes(Index n) { return 2 * 4 * balance_length(n); }

// Some rows of one part, outside the buffer. Strides are in bytes.
struct PartRows {
  char* data;
  Index row_stride, item_stride;
};

// Rows on their way into or out of the packed buffer of an (m, n) matrix.
struct Transfer {
  char* packed;
  Index m, n, first_row, rows;
  PartRows parts[kMostParts];
};

// What code outside the tiles knows of a weight format.
struct FormatInfo {
  const char* name;
  const Part* parts;
  int part_count;
  void (*pack)(const FormatInfo&, const Transfer&);
  void (*unpack)(const FormatInfo&, const Transfer&);  // into rows whose items adjoin
  // Optional: one row of n weights into each part's items. False if the format cannot hold them.
  bool (*encode_row)(const float* weights, Index n, char* const* items) = nullptr;
};

static constexpr Index packed_bytes(const FormatInfo& format, Index m, Index n) {
  Index bytes = 0;
  for (int part = 0; part < format.part_count; ++part)
    bytes += padded_bytes(format.parts[part], m, n);
  return bytes;
}

}  // namespace xplinear
