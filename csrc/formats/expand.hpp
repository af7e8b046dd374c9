// Decodes part of a panel into scratch memory.
#pragma once

#include "formats/record.hpp"

namespace xplinear {
namespace {

// Writes `depth` rows of T, each `width` outputs from `first` on, rounded up to whole vectors. The
// weights are decoded as tiles decode them, whatever T is.
template <class Format, class T>
void expand_panel(const PanelCursor panel, Index first, Index width, Index depth, T* to) {
  using Decoded = typename Format::Decoded;
  constexpr Part values = Format::parts[0];
  constexpr bool converts = !std::is_same_v<Decoded, T>;
  const Index stride = round_up(width, kLanes<T>);
  Decoded unconverted[kPanel] = {};
  for (Index k = 0; k < depth; ++k, to += stride) {
    const char* row = panel.values + k / values.inputs_per_item * panel.width * values.item_bytes;
    SharedItems<Format> items(panel, k, first);
    for (Index column = 0; column < width; column += kLanes<Decoded>) {
      const Vec<Decoded> weights = Format::decode(row + (first + column) * values.item_bytes,
                                                  items.take(), k % values.inputs_per_item);
      if constexpr (converts)
        write(unconverted + column, weights);
      else
        write(to + column, weights);
    }
    for (Index column = 0; converts && column < stride; column += kLanes<T>)
      write(to + column, load<T, kTypeOf<Decoded>>(unconverted + column));
  }
}

}  // namespace
}  // namespace xplinear
