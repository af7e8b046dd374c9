// A spec is bytes that say what a buffer cannot: the dtypes and the options.
#pragma once

#include <cstring>

#include "formats/quantized/kinds.hpp"
#include "python/errors.hpp"
#include "runtime/kernels.hpp"

namespace xplinear {
namespace {

struct Spec {
  Type x;
  std::uint8_t w;  // a Type, or a FormatCode where the weights are packed
  Type b, y;
  ActivationCode activation;
  std::uint8_t is_in_out, batch_ndim, may_pair;
};

// What may follow the spec of a product with packed weights.
struct PackedOptions {
  AffineParameters parameters;
  Index is_balanced, rounds_inputs, is_transposed;
};

struct PackedSpec {
  Spec spec;
  PackedOptions options;
};

template <class Value>
bool parse_bytes(PyObject* bytes, Value& value) {
  char* data;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(bytes, &data, &size) != 0) return false;
  if (size != sizeof value) return refuse("the spec has the wrong length");
  std::memcpy(&value, data, sizeof value);
  return true;
}

inline bool is_known(Type type) {
  return require(static_cast<std::size_t>(type) < sizeof kTypes / sizeof *kTypes,
                 "the spec has an unknown dtype");
}

// The quantized kinds follow the formats of panels.
inline bool is_known_format(Index code, const Kernels& kernels) {
  return require(0 <= code && code < kernels.format_count + kQuantizedKindCount,
                 "the weight format is unknown");
}

inline bool is_valid(const Spec& spec, const Kernels& kernels, bool is_packed) {
  return is_known(spec.x) && is_known(spec.b) && is_known(spec.y) &&
         (is_packed ? is_known_format(spec.w, kernels) : is_known(Type{spec.w})) &&
         require(static_cast<int>(spec.activation) < kernels.activation_count,
                 "the spec has an unknown activation") &&
         require(spec.is_in_out <= 1 && spec.may_pair <= 1, "a flag in the spec is not 0 or 1");
}

inline bool parse_spec(PyObject* bytes, const Kernels& kernels, Spec& spec) {
  return parse_bytes(bytes, spec) && is_valid(spec, kernels, false);
}

inline bool parse_spec(PyObject* bytes, const Kernels& kernels, Spec& spec,
                       PackedOptions& options) {
  PackedSpec whole{};
  const bool is_short = PyBytes_Check(bytes) && PyBytes_Size(bytes) == sizeof spec;
  if (!(is_short ? parse_bytes(bytes, whole.spec) : parse_bytes(bytes, whole))) return false;
  spec = whole.spec, options = whole.options;
  return is_valid(spec, kernels, true) &&
         require(((options.is_balanced | options.rounds_inputs | options.is_transposed) & ~1) == 0,
                 "a flag in the spec is not 0 or 1");
}

template <int Count>
bool parse_types(PyObject* bytes, Type (&types)[Count]) {
  if (!parse_bytes(bytes, types)) return false;
  for (const Type type : types)
    if (!is_known(type)) return false;
  return true;
}

}  // namespace
}  // namespace xplinear
