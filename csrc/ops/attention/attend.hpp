// softmax(q kᵀ · scale + bias) v, in the arrangement that suits the number of queries.
#pragma once

#include "ops/attention/backward.hpp"
#include "ops/attention/few_queries.hpp"
#include "ops/attention/many_queries.hpp"
#include "ops/attention/rounded.hpp"

namespace xplinear {
namespace {

template <class T>
double work_of(const Attention& call) {
  const Index seen = clamped(call.highest - call.lowest + kEdgeStrip<T>, 0, call.keys);
  return (call.queries + 4.0) * call.batches * seen * (call.depth + call.value_depth + 24) /
         kLanes<T>;
}

template <class T>
Outcome attend(const Attention& call, const Control& control) {
  const double work = work_of<T>(call);
  // The backward pass must find the very scores that `saved` came from, and has one arrangement.
  const bool has_many = call.queries > kFewQueries || call.saved;
  BlockMasks<T> masks(call);
  const Status status =
      has_many ? masks.build(control) : masks.build_for_few_queries(call, control);
  if (status != Status::done) return {status, BlockMask<T>::kName};
  const Index threads = threads_for(work, control);
  if constexpr (std::is_same_v<T, float>)
    if (RoundedAttention::serves(call))
      return launch(RoundedAttention(call, masks, threads), work, control);
  if (has_many) return launch(ManyQueries<T>(call, masks, threads), work, control);
  FewQueries<T> plan(call, masks, threads);
  if (!plan.allocate()) return {Status::out_of_memory, plan.kName};
  return launch(plan, work, control, plan.backwards);
}

template <class T>
Outcome attend_backward(const AttentionGradients& call, const Control& control) {
  BlockMasks<T> masks(call);
  if (const Status status = masks.build(control); status != Status::done)
    return {status, BlockMask<T>::kName};
  Backward<T> plan(call, masks);
  const double work = 2.5 * work_of<T>(call);
  Outcome outcome = launch(plan, work, control);
  while (outcome.status == Status::done && plan.next_round()) {
    // A round may end before the pool first looks for an interrupt.
    if (work > kLongWork && control.should_stop && control.should_stop(control.context))
      return {Status::interrupted, outcome.path};
    outcome = launch(plan, work, control);
  }
  return outcome;
}

}  // namespace
}  // namespace xplinear
