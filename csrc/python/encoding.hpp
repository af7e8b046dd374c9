// Weights into a format's parts, for the formats whose definition takes many passes.
#pragma once

#include "formats/quantized/int4.hpp"
#include "python/packing.hpp"

namespace xplinear {
namespace {

// Null for a format that has none.
decltype(FormatInfo::encode_row) encoder_of(Index known_code, const Kernels& kernels) {
  const Index kind = known_code - kernels.format_count;
  if (kind < 0) return kernels.formats[known_code].encode_row;
  if (kQuantizedKinds[kind].layout.is_rotated) return kernels.encode_rotated;
  return std::strcmp(kQuantizedKinds[kind].name, "q4_0") == 0 ? encode_int4 : nullptr;
}

PyObject* can_encode(PyObject*, PyObject* code_object) {
  Index code;
  if (!parse_integer(code_object, code) || !is_known_format(code, any_kernels())) return nullptr;
  return PyBool_FromLong(encoder_of(code, any_kernels()) != nullptr);
}

PyObject* encode(PyObject*, PyObject* const* args, Py_ssize_t count) {
  constexpr int kFirstPart = 2;
  const Kernels* kernels = selected_kernels();
  Index code;
  if (!kernels || !has_arguments(count, kFirstPart + 1, kFirstPart + kMostParts) ||
      !parse_integer(args[0], code) || !is_known_format(code, *kernels))
    return nullptr;
  const auto encode_row = encoder_of(code, *kernels);
  Argument w, parts[kMostParts];
  bool fine = require(encode_row, "the format has no encoder") &&
              w.parse_buffer(args[1], sizeof(float), false) &&
              require(w.view.shape.ndim == 2 && !w.is_empty() && w.is_aligned(sizeof(float)) &&
                          has_c_strides(w.view, sizeof(float)),
                      "the weights must be an aligned, C-contiguous matrix");
  Transfer transfer;
  transfer.n = fine ? from_end(w.view, 1) : 0;
  PackedShape shape;
  fine =
      fine && is_fine(shape.set(*kernels, {code}, from_end(w.view, 2), transfer.n)) &&
      require(count == kFirstPart + shape.part_count(), "the format has another number of parts");
  for (int i = 0; fine && i < shape.part_count(); ++i)
    fine = parse_part(args[kFirstPart + i], shape.part(i), i, true, parts[i], transfer);
  fine = fine && fits(transfer.rows == from_end(w.view, 2));
  bool holds_them = true;
  for (Index row = 0; fine && holds_them && row < transfer.rows; ++row) {
    char* items[kMostParts];
    for (int i = 0; i < shape.part_count(); ++i)
      items[i] = transfer.parts[i].data + row * transfer.parts[i].row_stride;
    const float* weights = reinterpret_cast<const float*>(w.view.data) + row * transfer.n;
    holds_them = encode_row(weights, transfer.n, items);
  }
  w.release();
  for (Argument& part : parts) part.release();
  return fine ? PyBool_FromLong(holds_them) : nullptr;
}

}  // namespace
}  // namespace xplinear
