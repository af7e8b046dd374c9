// A weight format, and the buffer that holds weights of some shape in it.
#pragma once

#include "formats/quantized/kinds.hpp"
#include "runtime/kernels.hpp"
#include "runtime/views.hpp"

namespace xplinear {
namespace {

inline bool has_c_strides(const View& view, Index item_bytes) {
  for (int axis = view.shape.ndim - 1; axis >= 0; item_bytes *= view.shape.length[axis--])
    if (view.shape.length[axis] > 1 && view.stride[axis] != item_bytes) return false;
  return true;
}

struct WeightFormat {
  Index code = -1;  // in the kernels' formats of panels, and beyond them in the quantized kinds
  AffineParameters parameters{};
  bool is_balanced = false;

  bool is_given() const { return code >= 0; }
};

// A checked format with the shape of its weights.
struct PackedShape {
  FormatCode code;
  const FormatInfo* panels;  // null for a quantized kind
  QuantizedFormat quantized;
  Index m, n;
  bool is_balanced;

  // This and `check` give null, or what is wrong.
  const char* set(const Kernels& kernels, const WeightFormat& format, Index outputs, Index inputs) {
    const auto& [group, zero, has_offsets] = format.parameters;
    const Index kind = format.code - kernels.format_count;
    code = static_cast<FormatCode>(format.code), m = outputs, n = inputs;
    is_balanced = format.is_balanced, panels = kind < 0 ? kernels.formats + format.code : nullptr;
    if (m < 0 || n < 0 || (m + 1.0) * (n + 1.0) > kMostElements)
      return "the weights have an impossible shape";
    const bool suits = panels ? !group && !zero && !has_offsets
                              : resolve(kQuantizedKinds[kind], format.parameters, n, quantized);
    return suits ? nullptr : "the parameters do not suit the weight format";
  }

  const char* check(const View& packed) const {
    if (packed.shape.ndim != 1 || !has_c_strides(packed, 1) ||
        reinterpret_cast<std::uintptr_t>(packed.data) % kCacheLine)
      return "packed weights must be one run of bytes, aligned to 64";
    if (packed.shape.length[0] == bytes()) return nullptr;
    return "the packed weights are not of packed_size(format, m, n) bytes";
  }

  const Quantization* quantization() const { return panels ? nullptr : &quantized.layout; }

  Index bytes() const {
    return (panels ? packed_bytes(*panels, m, n) : packed_bytes(quantized.layout, m, n)) +
           is_balanced * balance_bytes(n);
  }

  const float* balance_in(const char* packed) const {
    if (!is_balanced) return nullptr;
    return reinterpret_cast<const float*>(packed + bytes() - balance_bytes(n));
  }

  int part_count() const {
    if (panels) return panels->part_count;
    return has_part_of_scales(*quantized.kind) ? 2 + quantized.layout.has_offsets : 1;
  }

  // A part as the caller holds it.
  struct Columns {
    const char* name;
    Index item_bytes, items;
  };

  Columns part(int i) const {
    if (panels) {
      const Part& part = panels->parts[i];
      return {part.name, part.item_bytes, items_in_row(part, n)};
    }
    const QuantizedKind& kind = *quantized.kind;
    if (i == 0) return {"values", 1, ceil_div(n, kind.block_inputs) * kind.block_bytes};
    return {i == 1 ? "scales" : "offsets", 4, ceil_div(n, quantized.group)};
  }
};

}  // namespace
}  // namespace xplinear
