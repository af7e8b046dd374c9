// Attention, forward and backward.
#pragma once

#include "python/operations.hpp"

namespace xplinear {
namespace {

template <int Count>
struct ViewsOf {
  View* views[Count];
  explicit ViewsOf(Argument* arrays) {
    for (int i = 0; i < Count; ++i) views[i] = &arrays[i].view;
  }
};

double multiplications(const Attention& call) {
  return (call.keys + 1.0) * call.batches * call.queries * (call.depth + call.value_depth);
}

// Routes pass sinks as a bias of shape (..., 1, 1), and users without those two axes.
enum class Sinks { as_bias, by_head };

constexpr int kAttentionOperands = 6;

void expect_operands(const Operation& operation, PyObject* const* args, Expected* arrays) {
  const Type types[] = {operation.q,   operation.k, operation.v,
                        Type::boolean, operation.b, operation.sinks};
  for (int i = 0; i < kAttentionOperands; ++i)
    arrays[i] = {args[i], types[i],
                 i < 3    ? Role::operand
                 : i == 3 ? Role::mask
                          : Role::optional_operand};
}

PyObject* attend_with(const Operation& operation, Sinks sinks, PyObject* const* operands,
                      PyObject* saved, PyObject* y, Index threads) {
  const Kernels* kernels = selected_kernels();
  if (!kernels) return nullptr;
  Expected arrays[8];
  expect_operands(operation, operands, arrays);
  arrays[6] = {saved, operation.sums, Role::optional_result};
  arrays[7] = {y, operation.y, Role::result};
  return with_views(arrays, [&](Argument* a) {
    if (View& view = a[5].view; sinks == Sinks::by_head && view.data && view.shape.ndim <= 1)
      for (int i = 0; i < 2; ++i)
        view.stride[view.shape.ndim] = 0, view.shape.length[view.shape.ndim++] = 1;
    Attention call;
    return is_fine(
               reshape_attention(operation, selected_integer_tiles, ViewsOf<8>(a).views, call)) &&
           note_path(run(kernels->attend, call, multiplications(call), threads));
  });
}

PyObject* attend(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Index threads;
  if (!parse_threads(args, count, 8, threads)) return nullptr;
  return attend_with(prepared_in(self), Sinks::as_bias, args, args[6], args[7], threads);
}

// An empty dY leaves the gradients as they were.
PyObject* attend_backward(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Operation& operation = prepared_in(self);
  const Kernels* kernels = selected_kernels();
  Index threads;
  if (!kernels || !parse_threads(args, count, 13, threads)) return nullptr;
  Expected arrays[13];
  expect_operands(operation, args, arrays);
  for (int i = 6; i < 12; ++i)
    arrays[i] = {args[i], operation.sums, i == 6 ? Role::result : Role::optional_result};
  arrays[12] = {args[12], operation.y, Role::operand};
  return with_views(arrays, [&](Argument* a) {
    const ViewsOf<13> all(a);
    const GradientViews gradients{a[7].view, a[8].view, a[9].view, a[10].view, a[11].view};
    AttentionGradients call;
    return fits(split_into_groups(operation, nullptr, all.views, 13, call) &&
                describe(attention_views(all.views), a[12].view, gradients, call)) &&
           note_path(run(kernels->attend_backward, call, 3 * multiplications(call), threads));
  });
}

}  // namespace
}  // namespace xplinear
