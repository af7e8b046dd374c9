// Running a program. A step whose views leave their buffers, or do not fit each other, ends it with
// Status::out_of_range.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

#include "ops/prepared/program.hpp"
#include "ops/prepared/row_indices.hpp"
#include "runtime/pool.hpp"

namespace xplinear {
namespace {

// Gives the views the shape of the first, with its axes in the order of its memory, and merges the
// axes that adjoin in all of them. False if a view does not broadcast.
inline bool merge_axes(View* const* views, int count, bool keeps_last) {
  const View& y = *views[0];
  const int ndim = y.shape.ndim, free = ndim - keeps_last;
  if (free < 0) return false;
  int order[kMostPlaceAxes];
  for (int axis = 0; axis < ndim; ++axis) {
    int place = axis;
    for (; axis < free && place > 0 && y.stride[order[place - 1]] < y.stride[axis]; --place)
      order[place] = order[place - 1];
    order[place] = axis;
  }
  Index lengths[kMostPlaceAxes + 1] = {1}, strides[kRowOperands + 2][kMostPlaceAxes + 1] = {};
  int last = 0;
  for (int place = 0; place < ndim; ++place) {
    const Index length = y.shape.length[order[place]];
    Index own[kRowOperands + 2];
    bool adjoins = place < free;
    for (int i = 0; i < count; ++i) {
      const View& view = *views[i];
      const int axis = order[place] + view.shape.ndim - ndim;
      const bool repeats = axis < 0 || view.shape.length[axis] == 1;
      if (view.shape.ndim > ndim || (!repeats && view.shape.length[axis] != length)) return false;
      own[i] = repeats ? 0 : view.stride[axis];
      adjoins = adjoins && strides[i][last] == own[i] * length;
    }
    if (length == 1 && place < free) continue;
    if (!adjoins && lengths[last] > 1) lengths[++last] = 1;
    lengths[last] *= length;
    for (int i = 0; i < count; ++i) strides[i][last] = own[i];
  }
  for (int i = 0; i < count; ++i) {
    views[i]->shape.ndim = last + 1;
    std::copy_n(lengths, last + 1, views[i]->shape.length);
    std::copy_n(strides[i], last + 1, views[i]->stride);
  }
  return true;
}

// One step, on all of its rows or on those of one sequence.
class StepRun {
 public:
  StepRun(const Execution& execution, const Step& step, const Sequence* sequence,
          const Control& control)
      : e_(execution), step_(step), sequence_(sequence), control_(control) {}

  Status perform() {
    const int operands = step_.operands.size(), results = step_.results.size();
    for (int i = 0; i < larger(operands, kRowOperands); ++i)
      if (!find(i < operands ? step_.operands[i] : kAbsent, in_[i])) return kMisfit;
    for (int i = 0; i < larger(results, 2); ++i)
      if (!find(i < results ? step_.results[i] : kAbsent, out_[i])) return kMisfit;
    if (!in_[0].data || !out_[0].data) return kMisfit;
    if (step_.kind == Step::Kind::multiply) return multiply();
    if (step_.kind == Step::Kind::attend) return attend();
    if (step_.kind == Step::Kind::look_up) return look_up();
    return step_.kind == Step::Kind::activate ? activate() : map_rows(step_.function, in_);
  }

 private:
  static constexpr Status kMisfit = Status::out_of_range;
  static inline const Place kAbsent{};

  bool find(const Place& place, View& view) const {
    view.type = place.type, view.shape.ndim = place.shape.size(), view.data = nullptr;
    if (place.kind == Place::Kind::constant)
      view.data = const_cast<char*>(reinterpret_cast<const char*>(&e_.reals[place.constant]));
    if (place.kind != Place::Kind::view) return true;
    const Index size = size_of(place.type);
    Index offset = e_.numbers[place.offset];
    double end = 1.0 * offset + size, elements = 1;
    for (int axis = 0; axis < view.shape.ndim; ++axis) {
      const Index length = view.shape.length[axis] = e_.numbers[place.shape[axis]];
      view.stride[axis] = e_.numbers[place.strides[axis]] * size;
      if (length < 1 || view.stride[axis] < 0) return false;
      end += (length - 1.0) * view.stride[axis], elements *= length;
    }
    const Memory& memory = e_.buffers[place.buffer];
    if (offset < 0 || offset % size || end > memory.bytes || elements > kMostElements) return false;
    const auto narrow = [&](Index axis, Index first, Index count) {
      Index& length = view.shape.length[axis];
      if (length == 1) return true;  // it broadcasts
      offset += first * view.stride[axis];
      return first + count <= std::exchange(length, count);
    };
    if (sequence_) {
      const Index first = place.is_packed ? sequence_->packed_first : sequence_->first;
      for (const Index axis : place.batch_axes)
        if (!narrow(axis, sequence_->entry, 1)) return false;
      for (const Index axis : place.position_axes)
        if (!narrow(axis, first, sequence_->count)) return false;
    }
    view.data = memory.data + offset;
    return true;
  }

  Status multiply() {
    const int count = step_.operations.size();
    Product parts[kMostJoined];
    PackedShape shapes[kMostJoined];
    bool joins = count > 1;
    for (int i = 0; i < count; ++i) {
      View &w = in_[1 + 2 * i], &y = out_[i];
      if (!w.data || !y.data || !has_c_strides(y, size_of(y.type)) ||
          reshape_product(step_.operations[i], e_.kernels, e_.integer_tiles, in_[0], w,
                          in_[2 + 2 * i], y, shapes[i], parts[i]))
        return kMisfit;
      if (step_.is_gated && parts[0].m != parts[i].m) return kMisfit;
      joins = joins && can_join(parts[0], parts[i]);
    }
    if (joins) return e_.kernels.multiply_joined({parts, count, step_.is_gated}, control_).status;
    for (int i = 0; i < count; ++i)
      if (const Status status = e_.kernels.multiply(parts[i], control_).status;
          status != Status::done)
        return status;
    if (!step_.is_gated) return Status::done;
    View factors[kRowOperands] = {out_[0], out_[1]};
    find(kAbsent, out_[1]);
    return map_rows(RowFunction::multiply, factors);
  }

  Status attend() {
    View& saved = in_[6];
    find(kAbsent, saved);
    View* const views[] = {in_, in_ + 1, in_ + 2, in_ + 3, in_ + 4, in_ + 5, &saved, out_};
    Operation operation = step_.operations[0];
    operation.scale = e_.reals[step_.numbers[0]];
    operation.lowest = e_.numbers[step_.numbers[1]];
    operation.highest = e_.numbers[step_.numbers[2]];
    const View& y = out_[0];
    const int last = y.shape.ndim - 1;
    Attention call;
    if (last < 1 || (y.shape.length[last] > 1 && y.stride[last] != size_of(y.type)) ||
        !in_[1].data || !in_[2].data || reshape_attention(operation, e_.integer_tiles, views, call))
      return kMisfit;
    return e_.kernels.attend(call, control_).status;
  }

  Status look_up() try {
    const View &packed = in_[1], &y = out_[0];
    const Operation& operation = step_.operations[0];
    const Index m = operation.table_rows, n = from_end(y, 1);
    Shape rows = y.shape;
    Operand chosen;
    PackedShape shape;
    if (rows.ndim < 1 || in_[0].type != Type::f64 || !packed.data) return kMisfit;
    rows.length[rows.ndim - 1] = 1;
    if (!broadcast(in_[0], rows, 0, chosen) || !has_c_strides(y, size_of(y.type)) ||
        !operation.format.is_given() || shape.set(e_.kernels, operation.format, m, n) ||
        shape.check(packed))
      return kMisfit;
    RowIndices indices;
    if (!indices.read(chosen.data, chosen.rows, product_of(rows, 0, rows.ndim), m)) return kMisfit;
    return e_.kernels.look_up(indices.into(y, shape, packed.data), control_).status;
  } catch (const std::exception&) {
    return Status::out_of_memory;
  }

  Status activate() {
    View* const views[] = {out_, in_};
    Elementwise call;
    call.activation = step_.operations[0].activation, call.gradient = false;
    if (!merge_axes(views, 2, false) || !has_c_strides(out_[0], size_of(out_[0].type)) ||
        !describe(in_[0], in_[1], out_[0], call))
      return kMisfit;
    return e_.kernels.map(call, control_).status;
  }

  Status map_rows(RowFunction function, View* in) {
    View* const views[] = {out_, out_ + 1, in, in + 1, in + 2, in + 3};
    RowCall call;
    Operand* const operands[] = {&call.y,           &call.sum,         call.operands,
                                 call.operands + 1, call.operands + 2, call.operands + 3};
    if (!merge_axes(views, kRowOperands + 2, !is_elementwise(function))) return kMisfit;
    for (int i = 0; i < kRowOperands + 2; ++i) broadcast(*views[i], out_[0].shape, 0, *operands[i]);
    for (int i = 0; i < kRowFunctions[static_cast<int>(function)].needed_operands; ++i)
      if (!in[i].data) return kMisfit;
    call.function = function, call.epsilon = step_.numbers.empty() ? 0 : e_.reals[step_.numbers[0]];
    call.columns = from_end(out_[0], 1);
    call.rows = product_of(out_[0].shape, 0, out_[0].shape.ndim - 1);
    if (function == RowFunction::rotary && call.columns % 2) return kMisfit;
    return e_.kernels.map_rows(call, control_).status;
  }

  const Execution& e_;
  const Step& step_;
  const Sequence* sequence_;
  const Control& control_;
  View in_[1 + 2 * kMostJoined], out_[kMostJoined];
};

// With enough sequences each has one thread, which then waits for no other.
inline Status perform_by_sequence(const Execution& e, const Step& step, const Control& control) {
  const Index count = e.sequences.size();
  const bool are_shared = count < 4 * control.threads;
  std::atomic<Status> failure{Status::done};
  const auto perform = [&](Index task) {
    const Control own = are_shared ? control : Control{1, nullptr, nullptr};
    if (failure != Status::done) return;
    if (const Status status = StepRun(e, step, &e.sequences[task], own).perform();
        status != Status::done)
      failure = status;
  };
  for (Index task = 0; are_shared && task < count; ++task) perform(task);
  if (are_shared) return failure;
  const auto call = [](const void* function, Index task, Worker&) {
    (*static_cast<decltype(&perform)>(function))(task);
  };
  const Status status =
      execute_outer({count, control.threads, 0, true, false, call, &perform}, control);
  return status == Status::done ? failure.load() : status;
}

inline Outcome execute_program(const Execution& e, const Control& control) {
  using Clock = std::chrono::steady_clock;
  auto watched = Clock::now();
  for (const Step& step : e.steps) {
    const Status status = step.by_sequence ? perform_by_sequence(e, step, control)
                                           : StepRun(e, step, nullptr, control).perform();
    if (status != Status::done) return {status, "program"};
    // Each step may be too short to look out for interrupts itself.
    if (control.should_stop && Clock::now() - watched > std::chrono::milliseconds(100)) {
      if (control.should_stop(control.context)) return {Status::interrupted, "program"};
      watched = Clock::now();
    }
  }
  return {Status::done, "program"};
}

}  // namespace
}  // namespace xplinear
