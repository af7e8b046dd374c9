// softmax(q kᵀ · scale + bias) v, in the arrangement that suits the number of queries.
#pragma once

#include "ops/attention/few_queries.hpp"
#include "ops/attention/many_queries.hpp"

namespace xplinear {
namespace {

template <class T>
Outcome attend(const Attention& call, const Control& control) {
  const double work = (call.queries + 4.0) * call.batches * call.keys *
                      (call.depth + call.value_depth + 24) / kLanes<T>;
  if (call.queries <= FewQueries<T>::kQueries)
    return launch(FewQueries<T>(call), work, control, next_direction());
  return launch(ManyQueries<T>(call), work, control);
}

}  // namespace
}  // namespace xplinear
