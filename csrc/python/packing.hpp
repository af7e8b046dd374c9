// Packed weights: their size, and moving rows into and out of them.
#pragma once

#include "python/operation.hpp"
#include "python/threads.hpp"
#include "runtime/pool/runs.hpp"

namespace xplinear {
namespace {

bool parse_packed_shape(PyObject* format, PyObject* m, PyObject* n, PackedShape& shape) {
  WeightFormat parsed;
  Index outputs, inputs;
  return parse_option(format, parsed) && parse_integer(m, outputs) && parse_integer(n, inputs) &&
         is_fine(shape.set(any_kernels(), parsed, outputs, inputs));
}

bool parse_packed(PyObject* object, bool is_written, Argument& packed) {
  return packed.parse_buffer(object, 1, is_written);
}

bool holds(const Argument& packed, const PackedShape& shape) {
  return is_fine(shape.check(packed.view));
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

// Takes the number of threads off the end of the arguments, if it follows the parts.
bool parse_last_threads(PyObject* const* args, Py_ssize_t& count, Index& threads) {
  threads = 0;
  return count == 0 || !PyLong_Check(args[count - 1]) || parse_integer(args[--count], threads);
}

// As `run` counts, for a weight that is read from memory and written anew.
constexpr double kWorkOfAWeight = 16;

struct Move {
  const PackedShape& shape;
  const Transfer& transfer;
};

template <bool Packing>
Outcome move_rows(const Move& move, const Control& control) {
  const auto& [shape, transfer] = move;
  if (!shape.panels)
    return {(Packing ? pack_quantized : unpack_quantized)(shape.quantized, transfer, control), ""};
  // No two threads write to one cache line of the values.
  const FormatInfo& format = *shape.panels;
  const Transfer& all = transfer;
  const Index unit = kCacheLine / format.parts[0].item_bytes, skipped = all.first_row % unit;
  const auto move_units = [&](Index first, Index end) {
    const Index start = larger(first * unit - skipped, 0);
    Transfer some = all;
    some.first_row += start, some.rows = smaller(end * unit - skipped, all.rows) - start;
    for (int i = 0; i < format.part_count; ++i)
      some.parts[i].data += start * some.parts[i].row_stride;
    (Packing ? format.pack : format.unpack)(format, some);
  };
  return in_runs(ceil_div(skipped + all.rows, unit), 1, 1.0 * all.rows * all.n, control,
                 move_units);
}

template <bool Packing>
PyObject* transfer_rows(PyObject*, PyObject* const* args, Py_ssize_t count) {
  constexpr int kFirstPart = 5;
  PackedShape shape;
  Transfer transfer;
  Index threads;
  if (!parse_last_threads(args, count, threads) ||
      !has_arguments(count, kFirstPart + 1, kFirstPart + kMostParts) ||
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
    const double work = kWorkOfAWeight * transfer.rows * shape.n;
    fine = run(move_rows<Packing>, move, work, threads).status == Status::done;
  }
  packed.release();
  for (Argument& part : parts) part.release();
  return fine ? Py_NewRef(Py_None) : nullptr;
}

}  // namespace
}  // namespace xplinear
