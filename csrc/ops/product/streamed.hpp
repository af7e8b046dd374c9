// Panel tiles on packed weights, which they decode in registers.
#pragma once

#include "ops/product/panels.hpp"

namespace xplinear {
namespace {

template <class T>
class StreamedPath : public PathBase<T> {
  using PathBase<T>::p, PathBase<T>::blocking, PathBase<T>::sums, PathBase<T>::distance;

 public:
  static constexpr const char* kName = "streamed";
  static constexpr bool kSumsAcrossLanes = false;

  static bool serves(const Product& p) {
    bool streams = false;
    if (p.packed && !p.quantization && !p.is_transposed && !p.balance)
      Formats::with(p.format, [&](auto format) { streams = kPanelTilesRead<T, decltype(format)>; });
    return streams;
  }

  static bool is_best(const Product& p) {
    Index most_rows;
    Formats::with(p.format, [&](auto format) { most_rows = format.most_streamed_rows; });
    return p.rows <= most_streamed_rows(most_rows);
  }

  static BlockLimits limits(const Product& p, Distance) {
    return panel_limits<T>(p, kStrip / 2, p.rows <= kOnePassRows);
  }

  StreamedPath(const PathBase<T>& base, ScratchLayout&) : PathBase<T>(base) {}

  void multiply(const Strip<T>& strip, Worker& worker) const {
    multiply_by_panels(*this, strip, worker, [&](PanelTile<T>& tile, const Region& part, Index) {
      Upcoming next;
      Formats::with(tile.format = p.format, [&](auto format) {
        using Format = decltype(format);
        tile.panel = locate_panel<Format>(p.packed, p.m, p.n, part.column, strip.slice.k);
        next = upcoming_packed<Format>(p, strip.block, strip.slice, tile.panel);
      });
      tile.fetches_by_pages =
          p.rows <= kOnePassRows && distance == Distance::far && gains_from_several_streams();
      if (tile.fetches_by_pages) next.address += kNearByPages - kNear;
      return next;
    });
  }
};

}  // namespace
}  // namespace xplinear
