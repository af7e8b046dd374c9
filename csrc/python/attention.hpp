// Attention, forward and backward.
#pragma once

#include "python/operations.hpp"

namespace xplinear {
namespace {

// The arguments are the types, `Count` arrays, five numbers and perhaps the threads.
template <int Count>
bool parse_attention(PyObject* const* args, Py_ssize_t count, const Role (&roles)[Count],
                     Expected (&arrays)[Count], Attention& call, Index& group, Index& threads) {
  Type types[Count];
  if (!has_arguments(count, Count + 6, Count + 7) || !parse_types(args[0], types)) return false;
  for (int i = 0; i < Count; ++i) arrays[i] = {args[1 + i], types[i], roles[i]};
  const auto parse_real = [](PyObject* object, double& value) {
    value = PyFloat_AsDouble(object);
    return !PyErr_Occurred();
  };
  PyObject* const* numbers = args + 1 + Count;
  return parse_real(numbers[0], call.scale) && parse_real(numbers[1], call.softcap) &&
         parse_integer(numbers[2], call.lowest) && parse_integer(numbers[3], call.highest) &&
         parse_integer(numbers[4], group) && parse_threads(args, count, Count + 6, threads);
}

// The last array has a head for each query head.
bool split_all_heads(Argument* arrays, int count, Index group) {
  if (group == 1) return true;
  const Shape& last = arrays[count - 1].view.shape;
  if (group < 1 || last.ndim < 3 || last.ndim >= kMostAxes) return false;
  const Index heads = last.length[last.ndim - 3];
  if (heads % group) return false;
  for (int i = 0; i < count; ++i) split_heads(arrays[i].view, heads, group);
  return true;
}

AttentionViews attention_views(const Argument* a) {
  return {a[0].view, a[1].view, a[2].view, a[3].view, a[4].view, a[5].view, a[6].view};
}

double multiplications(const Attention& call) {
  return (call.keys + 1.0) * call.batches * call.queries * (call.depth + call.value_depth);
}

// Routes pass sinks as a bias of shape (..., 1, 1), and users without those two axes.
enum class Sinks { as_bias, by_head };

PyObject* attend_with(Sinks sinks, PyObject* const* args, Py_ssize_t count) {
  constexpr Role given = Role::operand, optional = Role::optional_operand;
  constexpr Role roles[] = {
      given, given, given, Role::mask, optional, optional, Role::optional_result, Role::result};
  const Kernels* kernels = selected_kernels();
  Expected arrays[8];
  Attention call;
  Index group, threads;
  if (!kernels || !parse_attention(args, count, roles, arrays, call, group, threads))
    return nullptr;
  return with_views(arrays, [&](Argument* a) {
    const View& y = a[7].view;
    if (View& view = a[5].view; sinks == Sinks::by_head && view.data && view.shape.ndim <= 1)
      for (int i = 0; i < 2; ++i)
        view.stride[view.shape.ndim] = 0, view.shape.length[view.shape.ndim++] = 1;
    return fits(split_all_heads(a, 8, group) &&
                describe(attention_views(a), y, {y.data, y.type}, call)) &&
           note_path(run(kernels->attend, call, multiplications(call), threads));
  });
}

PyObject* attend(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return attend_with(Sinks::as_bias, args, count);
}

// An empty dY leaves the gradients as they were.
PyObject* attend_backward(PyObject*, PyObject* const* args, Py_ssize_t count) {
  constexpr Role given = Role::operand, optional = Role::optional_operand,
                 gradient = Role::optional_result;
  constexpr Role roles[] = {given,    given,        given,    Role::mask, optional,
                            optional, Role::result, gradient, gradient,   gradient,
                            gradient, gradient,     given};
  const Kernels* kernels = selected_kernels();
  Expected arrays[13];
  AttentionGradients call;
  Index group, threads;
  if (!kernels || !parse_attention(args, count, roles, arrays, call, group, threads))
    return nullptr;
  return with_views(arrays, [&](Argument* a) {
    const GradientViews gradients{a[7].view, a[8].view, a[9].view, a[10].view, a[11].view};
    return fits(split_all_heads(a, 13, group) &&
                describe(attention_views(a), a[12].view, gradients, call)) &&
           note_path(run(kernels->attend_backward, call, 3 * multiplications(call), threads));
  });
}

}  // namespace
}  // namespace xplinear
