// Packed weights: their size, and moving rows into and out of them.
#pragma once

#include "python/arguments.hpp"
#include "python/specs.hpp"
#include "python/tables.hpp"
#include "python/threads.hpp"

namespace xplinear {
namespace {

// A checked format with the shape of its weights.
struct PackedShape {
  FormatCode code;
  const FormatInfo* panels;  // null for a quantized kind
  QuantizedFormat quantized;
  Index m, n;
  bool is_balanced;

  bool set(Index known_code, const AffineParameters& parameters, Index outputs, Index inputs,
           bool balanced = false) {
    const Kernels& kernels = any_kernels();
    const Index kind = known_code - kernels.format_count;
    code = static_cast<FormatCode>(known_code), m = outputs, n = inputs, is_balanced = balanced;
    panels = kind < 0 ? kernels.formats + known_code : nullptr;
    return require(m >= 0 && n >= 0 && (m + 1.0) * (n + 1.0) <= kMostElements,
                   "the weights have an impossible shape") &&
           require(panels ? !parameters.group && !parameters.zero && !parameters.has_offsets
                          : resolve(kQuantizedKinds[kind], parameters, n, quantized),
                   "the parameters do not suit the weight format");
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

// A format is its code, or the tuple (code, group, zero, has_offsets, is_balanced).
bool parse_packed_shape(PyObject* format, PyObject* m, PyObject* n, PackedShape& shape) {
  Index fields[5] = {}, outputs, inputs;
  const bool is_tuple = PyTuple_Check(format);
  if (is_tuple && PyTuple_Size(format) != 5) return refuse("a format has four parameters or none");
  for (int i = 0; i < (is_tuple ? 5 : 1); ++i)
    if (!parse_integer(is_tuple ? PyTuple_GetItem(format, i) : format, fields[i])) return false;
  return is_known_format(fields[0], any_kernels()) && parse_integer(m, outputs) &&
         parse_integer(n, inputs) &&
         shape.set(fields[0], {fields[1], fields[2], fields[3]}, outputs, inputs, fields[4]);
}

bool parse_packed(PyObject* object, bool is_written, Argument& packed) {
  return packed.parse_buffer(object, 1, is_written) &&
         require(packed.view.shape.ndim == 1 && has_c_strides(packed.view, 1) &&
                     packed.is_aligned(kCacheLine),
                 "packed weights must be one run of bytes, aligned to 64");
}

bool holds(const Argument& packed, const PackedShape& shape) {
  return require(packed.view.shape.length[0] == shape.bytes(),
                 "the packed weights are not of packed_size(format, m, n) bytes");
}

PyObject* packed_size(PyObject*, PyObject* const* args, Py_ssize_t count) {
  PackedShape shape;
  if (!has_arguments(count, 3, 3) || !parse_packed_shape(args[0], args[1], args[2], shape))
    return nullptr;
  return PyLong_FromLongLong(shape.bytes());
}

// Fills in one part of a transfer. The first part sets its number of rows.
bool parse_part(PyObject* object, const PackedShape::Columns& part, int position, bool is_written,
                Argument& argument, Transfer& transfer) {
  if (!argument.parse_buffer(object, part.item_bytes, is_written)) return false;
  const View& view = argument.view;
  if (position == 0) transfer.rows = from_end(view, 2);
  const Index items = part.items;
  if (view.shape.ndim != 2 || from_end(view, 2) != transfer.rows || from_end(view, 1) != items) {
    PyErr_Format(PyExc_ValueError, "The kernel cannot take this call: the %s are not (%lld, %lld).",
                 part.name, static_cast<long long>(transfer.rows), static_cast<long long>(items));
    return false;
  }
  transfer.parts[position] = {view.data, view.stride[0], view.stride[1]};
  return require(!is_written || argument.is_empty() || has_c_strides(view, part.item_bytes),
                 "the result must be C-contiguous");
}

struct Move {
  const PackedShape& shape;
  const Transfer& transfer;
};

template <bool Packing>
Outcome move_rows(const Move& move, const Control& control) {
  const auto& [shape, transfer] = move;
  if (!shape.panels)
    return {(Packing ? pack_quantized : unpack_quantized)(shape.quantized, transfer, control), ""};
  (Packing ? shape.panels->pack : shape.panels->unpack)(*shape.panels, transfer);
  return {Status::done, ""};
}

template <bool Packing>
PyObject* transfer_rows(PyObject*, PyObject* const* args, Py_ssize_t count) {
  constexpr int kFirstPart = 5;
  PackedShape shape;
  Transfer transfer;
  if (!has_arguments(count, kFirstPart + 1, kFirstPart + kMostParts) ||
      !parse_packed_shape(args[0], args[2], args[3], shape) ||
      !parse_integer(args[4], transfer.first_row))
    return nullptr;
  transfer.m = shape.m, transfer.n = shape.n;
  Argument packed, parts[kMostParts];
  bool fine =
      require(count == kFirstPart + shape.part_count(), "the format has another number of parts") &&
      parse_packed(args[1], Packing, packed) && holds(packed, shape);
  for (int i = 0; fine && i < shape.part_count(); ++i)
    fine = parse_part(args[kFirstPart + i], shape.part(i), i, !Packing, parts[i], transfer);
  fine = fine && require(0 <= transfer.first_row && transfer.first_row <= shape.m - transfer.rows,
                         "the rows lie outside the weights");
  if (fine) {
    transfer.packed = packed.view.data;
    const Move move{shape, transfer};
    fine = run(move_rows<Packing>, move, 1.0 * transfer.rows * shape.n, 0).status == Status::done;
  }
  packed.release();
  for (Argument& part : parts) part.release();
  return fine ? Py_NewRef(Py_None) : nullptr;
}

}  // namespace
}  // namespace xplinear
