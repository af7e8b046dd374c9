// activation(x wᵀ + b), on the first path that serves it.
#pragma once

#include "ops/product/dot.hpp"
#include "ops/product/in_place.hpp"
#include "ops/product/integer.hpp"
#include "ops/product/levels.hpp"
#include "ops/product/narrow.hpp"
#include "ops/product/short.hpp"
#include "ops/product/staged.hpp"
#include "ops/product/streamed.hpp"

namespace xplinear {
namespace {

template <class T, class Path, class... Others>
Outcome multiply_on_first(const Product& p, const Control& control) {
  if constexpr (sizeof...(Others) > 0) {
    if (!Path::serves(p)) return multiply_on_first<T, Others...>(p, control);
  }
  const bool far = weights_are_far(p);
  const double work = estimate_work<T>(p, Path::kSumsAcrossLanes);
  const Blocking blocking = choose_blocking(p, Path::limits(p, far), work, far, control);
  const bool backwards = !far && p.rows <= 2 * kDotRows && next_direction();
  return launch(ProductPlan<T, Path>(p, blocking), work, control, backwards);
}

template <class T>
Outcome multiply(const Product& p, const Control& control) {
  if constexpr (sizeof(T) == 4) {
    if (takes_integers(p)) return multiply_integers(p, control);
    if (LevelsPath::serves(p)) return multiply_on_first<T, LevelsPath>(p, control);
  }
  if (is_better_swapped<T>(p)) return multiply_on_first<T, ShortPath<T>>(swapped(p), control);
  return multiply_on_first<T, StreamedPath<T>, ShortPath<T>, NarrowPath<T>, DotPath<T>,
                           InPlacePath<T>, StagedPath<T>>(p, control);
}

}  // namespace
}  // namespace xplinear
