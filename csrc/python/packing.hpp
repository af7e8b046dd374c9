// Packed weights: their size, and moving rows into and out of them.
#pragma once

#include "python/arguments.hpp"
#include "python/specs.hpp"
#include "python/tables.hpp"

namespace xplinear {
namespace {

struct PackedShape {
  const FormatInfo* format;
  Index m, n;
};

bool parse_packed_shape(PyObject* code_object, PyObject* m, PyObject* n, PackedShape& shape) {
  Index code;
  if (!parse_integer(code_object, code) || !is_known_format(code, any_kernels()) ||
      !parse_integer(m, shape.m) || !parse_integer(n, shape.n))
    return false;
  shape.format = any_kernels().formats + code;
  return require(shape.m >= 0 && shape.n >= 0 && (shape.m + 1.0) * (shape.n + 1.0) <= kMostElements,
                 "the weights have an impossible shape");
}

bool parse_packed(PyObject* object, bool is_written, Argument& packed) {
  return packed.parse_buffer(object, 1, is_written) &&
         require(packed.view.shape.ndim == 1 && has_c_strides(packed.view, 1) &&
                     packed.is_aligned(kCacheLine),
                 "packed weights must be one run of bytes, aligned to 64");
}

bool holds(const Argument& packed, const PackedShape& shape) {
  return require(packed.view.shape.length[0] == packed_bytes(*shape.format, shape.m, shape.n),
                 "the packed weights are not of packed_size(format, m, n) bytes");
}

PyObject* packed_size(PyObject*, PyObject* const* args, Py_ssize_t count) {
  PackedShape shape;
  if (!has_arguments(count, 3, 3) || !parse_packed_shape(args[0], args[1], args[2], shape))
    return nullptr;
  return PyLong_FromLongLong(packed_bytes(*shape.format, shape.m, shape.n));
}

// Fills in one part of a transfer. The first part sets its number of rows.
bool parse_part(PyObject* object, const Part& part, int position, bool is_written,
                Argument& argument, Transfer& transfer) {
  if (!argument.parse_buffer(object, part.item_bytes, is_written)) return false;
  const View& view = argument.view;
  if (position == 0) transfer.rows = from_end(view, 2);
  const Index items = items_in_row(part, transfer.n);
  if (view.shape.ndim != 2 || from_end(view, 2) != transfer.rows || from_end(view, 1) != items) {
    PyErr_Format(PyExc_ValueError, "The kernel cannot take this call: the %s are not (%lld, %lld).",
                 part.name, static_cast<long long>(transfer.rows), static_cast<long long>(items));
    return false;
  }
  transfer.parts[position] = {view.data, view.stride[0], view.stride[1]};
  return require(!is_written || argument.is_empty() || has_c_strides(view, part.item_bytes),
                 "the result must be C-contiguous");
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
  const FormatInfo& format = *shape.format;
  transfer.m = shape.m, transfer.n = shape.n;
  Argument packed, parts[kMostParts];
  bool fine =
      require(count == kFirstPart + format.part_count, "the format has another number of parts") &&
      parse_packed(args[1], Packing, packed) && holds(packed, shape);
  for (int i = 0; fine && i < format.part_count; ++i)
    fine = parse_part(args[kFirstPart + i], format.parts[i], i, !Packing, parts[i], transfer);
  fine = fine && require(0 <= transfer.first_row && transfer.first_row <= shape.m - transfer.rows,
                         "the rows lie outside the weights");
  if (fine) {
    transfer.packed = packed.view.data;
    PyThreadState* state = PyEval_SaveThread();
    (Packing ? format.pack : format.unpack)(format, transfer);
    PyEval_RestoreThread(state);
  }
  packed.release();
  for (Argument& part : parts) part.release();
  return fine ? Py_NewRef(Py_None) : nullptr;
}

}  // namespace
}  // namespace xplinear
