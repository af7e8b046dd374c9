// Runs of queries or of keys, and the window: the diagonals that queries see. Causality is a window
// that is open on the left.
#pragma once

#include "isa/simd.hpp"
#include "runtime/calls.hpp"

namespace xplinear {
namespace {

struct Span {
  Index first, end;

  Index size() const { return end - first; }
  Span within(Span outer) const {
    const Index start = clamped(first, outer.first, outer.end);
    return {start, clamped(end, start, outer.end)};
  }
};

// Where the edge of what is seen crosses a block, it is taken in strips that skip what is hidden.
template <class T>
constexpr Index kEdgeStrip = larger(2 * kLanes<T>, 16);

inline Span keys_in_window(const Attention& call, Span queries) {
  return Span{queries.first + call.lowest, queries.end + call.highest}.within({0, call.keys});
}

inline Span queries_in_window(const Attention& call, Span keys) {
  return Span{keys.first - call.highest, keys.end - call.lowest}.within({0, call.queries});
}

inline bool window_covers(const Attention& call, Span queries, Span keys) {
  return queries.end - 1 + call.lowest <= keys.first &&
         keys.end - 1 <= queries.first + call.highest;
}

}  // namespace
}  // namespace xplinear
