// What the two paths that use panel tiles share.
#pragma once

#include "ops/product/loop_nest.hpp"
#include "tiles/panel_tiles.hpp"

namespace xplinear {
namespace {

// If the weights are read only once, whole panels make the longest stream.
template <class T>
BlockLimits panel_limits(const Product& p, Index least_rows, bool read_once) {
  const Index bytes = read_once ? kStreamBytes : panel_block_bytes(p.rows);
  const Index weights = elements_in<T>(bytes);
  // A large transposed X, as for a gradient of weights, is turned again for each block of columns.
  const bool turns_inputs = !p.packed && p.x.step != size_of(p.x.type) &&
                            p.rows * p.n * Index{sizeof(T)} > most_staged_bytes();
  const Index panels = turns_inputs ? 4 : p.rows > kFewRows && bytes >= kBytesForTwoPanels ? 2 : 1;
  const Index narrowest = smaller(panels, ceil_div(larger(p.m, 1), kPanel)) * kPanel;
  const Index depth =
      p.n * narrowest <= weights ? larger(p.n, 1) : even_block(p.n, weights / narrowest, kChain);
  return {least_rows, 22 * kStrip, kPanel, clamped(weights / depth / kPanel * kPanel, kPanel, 1024),
          depth};
}

// Memory to fetch while a panel is multiplied: the weights that take its place in the next block.
struct Upcoming {
  std::uintptr_t address;
  Index bytes;
};

template <class Format>
Upcoming upcoming_packed(const Product& p, const Region& block, const Slice& slice,
                         const PanelCursor& panel) {
  constexpr Part values = Format::parts[0];
  const auto bytes_of = [&](Index inputs) {
    return items_in_row(values, inputs) * values.item_bytes;
  };
  const Index bytes = kPanel * bytes_of(slice.depth);
  Index distance = bytes;
  if (p.rows <= kOnePassRows)  // one tile, so nothing to spread them over
    distance = kNear;
  else if (slice.k + slice.depth >= p.n)
    distance = block.columns * bytes_of(p.n) - kPanel * bytes_of(slice.k);
  return {address_of(panel.values) + distance, bytes};
}

// For a path that stages its weights.
XPLINEAR_ONE_COPY Upcoming upcoming_staged(const Product& p, const Region& block,
                                           const Slice& slice, Index column) {
  Upcoming next{};
  if (p.is_transposed) return next;
  if (const Quantization* q = p.quantization) {
    // The bands of the next block are one run, of which each slice takes its part.
    const Index bytes = band_bytes(*q, p.n), each = kPanel / kBand * bytes / larger(p.n, 1) + 1;
    next = {address_of(p.packed) + (column + block.columns) / kBand * bytes + slice.k * each,
            slice.depth * each};
  } else if (p.packed) {
    Formats::with(p.format, [&](auto format) {
      using Format = decltype(format);
      next = upcoming_packed<Format>(p, block, slice,
                                     locate_panel<Format>(p.packed, p.m, p.n, column, slice.k));
    });
  } else if (rows_of_w_adjoin(p)) {
    // The next block is one run, of which each slice takes its part.
    const Index distance = (block.columns * p.n + slice.k * (kPanel - 1)) * p.w.step;
    next = {address_of(weights_at(p, block.batch, slice.k, column).data) + distance,
            slice.depth * kPanel * p.w.step};
  }
  return next;
}

// Whether tiles fetch the next block's weights, beside a block of so many columns.
template <class T>
XPLINEAR_ONE_COPY bool repays_fetching(const Product& p, Distance distance, Index columns) {
  if (distance == Distance::far || (p.rows >= kRowsThatHideFetching && columns != p.m)) return true;
  if (p.rows <= kOnePassRows) return false;
  const Index height = next_height(p.rows, panel_tile_rows<T>(p.rows, kPanel / kLanes<T>));
  const Index width = most_vectors<T>(static_cast<int>(height)) * kLanes<T>;
  const bool are_narrow = p.packed && kNarrowTilesInAPanel * width <= kPanel;
  return distance == Distance::doubtful || (are_narrow && bytes_of_weights(p) > l2_bytes());
}

// Multiplies a strip by each panel of its block. `aim(tile, part, left)` points the tile at the
// weights of the panel that starts `left` columns into the block, and returns what is Upcoming.
template <class T, class Aim>
void multiply_by_panels(const PathBase<T>& path, const Strip<T>& strip, Worker& worker, Aim aim) {
  const auto& [p, blocking, sums, distance] = path;
  const Region y = strip.region();
  const bool only_adds_bias = sums.bias_is_one_row && p.activation == kIdentity;
  const bool fetches_weights = p.rows <= kFewRows && repays_fetching<T>(p, distance, y.columns);
  PanelTile<T> tile{};
  strip.describe(tile);
  tile.halves_chains = has_short_chains(p);
  if (p.rows > kFewRows) {
    const Index advances = panel_advances<T>(y.rows, smaller(kPanel, y.columns), tile.depth);
    tile.ahead = strip.next_inputs(advances * ceil_div(y.columns, kPanel));
  }
  for (Index left = 0; left < y.columns; left += kPanel) {
    const Region part{y.batch, y.row, y.rows, y.column + left, smaller(kPanel, y.columns - left)};
    const Index stride = round_up(part.columns, kLanes<T>);
    const Upcoming next = aim(tile, part, left);
    if (fetches_weights && next.bytes > 0)
      tile.ahead = strip.share(next.address, next.bytes,
                               panel_advances<T>(y.rows, part.columns, tile.depth));
    tile.sums =
        sums.start(worker) + (sums.are_kept ? left * blocking.rows + strip.row * stride : 0);
    tile.sums_stride = stride;
    tile.fresh = !sums.start_from_terms(tile, strip, part.columns) && strip.slice.fresh;
    tile.y = nullptr, tile.bias = nullptr;
    const Type direct = tile.in_pairs ? Type::bf16 : kTypeOf<T>;
    if (strip.slice.ends && p.y.type == direct && p.m >= kLanes<T> && p.rows > kMostRows) {
      tile.y = p.y.data + ((y.batch * p.rows + y.row) * p.m + part.column) * size_of(direct);
      tile.y_stride = p.m * size_of(direct);
      if (only_adds_bias && stride == part.columns) tile.bias = sums.bias_row(worker) + left;
    }
    sweep_panel(tile, y.rows, part.columns);
    if (strip.slice.ends && !tile.bias) sums.write_out(tile, part, left, worker);
  }
}

}  // namespace
}  // namespace xplinear
