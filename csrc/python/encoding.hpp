// Weights into a format's parts, for the formats whose definition takes many passes.
#pragma once

#include "formats/quantized/int4.hpp"
#include "isa/bytes.hpp"
#include "python/packing.hpp"

namespace xplinear {
namespace {

// To the nearest, and ties to even. It leaves weights that end up not finite to the definition.
bool encode_bfloat16(const float* weights, Index n, char* const* items) {
  std::uint32_t is_unfit = 0;
  char* values = items[0];
  for (Index k = 0; k < n; ++k) {
    const auto bits = read<std::uint32_t>(weights + k);
    is_unfit |= std::int32_t(bits & 0x7fffffff) >= 0x7f7f8000;
    write(values + 2 * k, std::uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
  }
  return !is_unfit;
}

// Null for a format that has none.
decltype(FormatInfo::encode_row) encoder_of(Index known_code, const Kernels& kernels) {
  const Index kind = known_code - kernels.format_count;
  if (kind < 0) {
    const FormatInfo& format = kernels.formats[known_code];
    return std::strcmp(format.name, "bfloat16") == 0 ? encode_bfloat16 : format.encode_row;
  }
  if (kQuantizedKinds[kind].layout.is_rotated) return kernels.encode_rotated;
  return std::strcmp(kQuantizedKinds[kind].name, "q4_0") == 0 ? encode_int4 : nullptr;
}

PyObject* can_encode(PyObject*, PyObject* name) {
  Index code;
  if (!parse_format_name(name, code)) return nullptr;
  return PyBool_FromLong(encoder_of(code, any_kernels()) != nullptr);
}

struct Encoding {
  decltype(FormatInfo::encode_row) encode_row;
  const float* weights;
  const Transfer& transfer;
  int part_count;
};

// The status is `out_of_range` if the format cannot hold the weights.
Outcome encode_rows(const Encoding& call, const Control& control) {
  const Transfer& to = call.transfer;
  std::atomic<bool> holds_them{true};
  const auto encode_some = [&](Index first, Index end) {
    for (Index row = first; row < end && holds_them; ++row) {
      char* items[kMostParts];
      for (int i = 0; i < call.part_count; ++i)
        items[i] = to.parts[i].data + row * to.parts[i].row_stride;
      if (!call.encode_row(call.weights + row * to.n, to.n, items)) holds_them = false;
    }
  };
  const Outcome outcome = in_runs(to.rows, kTasksEach, 2.0 * to.rows * to.n, control, encode_some);
  return outcome.status == Status::done && !holds_them ? Outcome{Status::out_of_range, ""}
                                                       : outcome;
}

PyObject* encode(PyObject*, PyObject* const* args, Py_ssize_t count) {
  constexpr int kFirstPart = 2;
  const Kernels* kernels = selected_kernels();
  Index code, threads;
  if (!kernels || !parse_last_threads(args, count, threads) ||
      !has_arguments(count, kFirstPart + 1, kFirstPart + kMostParts) ||
      !parse_format_name(args[0], code))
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
  Status status = Status::done;
  if (fine) {
    const Encoding call{encode_row, reinterpret_cast<const float*>(w.view.data), transfer,
                        shape.part_count()};
    status = run(encode_rows, call, kWorkOfAWeight * transfer.rows * transfer.n, threads).status;
  }
  w.release();
  for (Argument& part : parts) part.release();
  return fine && !PyErr_Occurred() ? PyBool_FromLong(status == Status::done) : nullptr;
}

// Most of its time goes to the system's fresh pages, which threads take side by side.
Outcome clear_bytes(const View& memory, const Control& control) {
  constexpr Index kHugePage = 2 << 20;
  const Index bytes = memory.shape.length[0];
  const Index skipped = reinterpret_cast<std::uintptr_t>(memory.data) % kHugePage;
  const auto clear_pages = [&](Index first, Index end) {
    const Index start = larger(first * kHugePage - skipped, 0);
    std::memset(memory.data + start, 0, smaller(end * kHugePage - skipped, bytes) - start);
  };
  return in_runs(ceil_div(skipped + bytes, kHugePage), kTasksEach, bytes / 4.0, control,
                 clear_pages);
}

PyObject* clear(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Index threads;
  Argument packed;
  const bool fine =
      parse_last_threads(args, count, threads) && has_arguments(count, 1, 1) &&
      parse_packed(args[0], true, packed) &&
      run(clear_bytes, packed.view, 2.0 * packed.view.shape.length[0], threads).status ==
          Status::done;
  packed.release();
  return fine ? Py_NewRef(Py_None) : nullptr;
}

}  // namespace
}  // namespace xplinear
