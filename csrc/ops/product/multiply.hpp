// activation(x wᵀ + b), on the first path that serves it.
#pragma once

#include "ops/product/by_columns.hpp"
#include "ops/product/dot.hpp"
#include "ops/product/in_place.hpp"
#include "ops/product/integer/plan.hpp"
#include "ops/product/levels.hpp"
#include "ops/product/narrow.hpp"
#include "ops/product/paired.hpp"
#include "ops/product/short.hpp"
#include "ops/product/staged.hpp"
#include "ops/product/streamed.hpp"

namespace xplinear {
namespace {

template <class T, class Path, class... Own>
XPLINEAR_ONE_COPY Outcome multiply_on(const Product& p, const Control& control, Own&... own) {
  const Distance distance = distance_of_weights(p);
  const double work = estimate_work<T>(p, Path::kSumsAcrossLanes);
  const Blocking blocking = choose_blocking(p, Path::limits(p, distance), work, control);
  const bool backwards = distance != Distance::far && p.rows <= 2 * kDotRows && next_direction();
  ScratchLayout scratch;
  const Sums<T> sums(p, blocking, Path::sums_stride(p, blocking), scratch);
  const PathBase<T> base{p, blocking, sums, distance};
  const Path path(base, scratch, own...);
  return {launch(ProductPlan<T>(base, path, scratch), work, control, backwards).status,
          Path::kName};
}

template <class Path>
bool is_forced(const Control& control) {
  return !std::strcmp(control.forced_path, Path::kName);
}

// Whether the path is wanted: as the forced one, or else as the fastest.
template <class Path>
bool takes(const Product& p, const Control& control) {
  if (!Path::serves(p)) return false;
  return control.forced_path ? is_forced<Path>(control) : Path::is_best(p);
}

template <class T, class Path, class... Others>
Outcome multiply_on_first(const Product& p, const Control& control) {
  if constexpr (sizeof...(Others) > 0) {
    if (!takes<Path>(p, control)) return multiply_on_first<T, Others...>(p, control);
  }
  return multiply_on<T, Path>(p, control);
}

template <class T>
XPLINEAR_ONE_COPY Outcome multiply_floats(const Product& p, const Control& control) {
  if (has_one_short_output(p) && (!control.forced_path || is_forced<ShortPath<T>>(control))) {
    if (!can_be_swapped(p)) return multiply_on<T, StagedPath<T>>(p, control);
    alignas(64) T weights[kMostShortInputs];
    return multiply_on_first<T, ShortPath<T>, InPlacePath<T>, StagedPath<T>>(swapped(p, weights),
                                                                             control);
  }
  const bool is_narrow = takes<NarrowPath<T>>(p, control);
  if (ColumnsPlan<T>::serves(p) &&
      (control.forced_path ? is_forced<ColumnsPlan<T>>(control) : is_narrow)) {
    const double work = estimate_work<T>(p, true);
    return launch(ColumnsPlan<T>(p, threads_for(work, control)), work, control);
  }
  if (is_narrow) return multiply_on<T, NarrowPath<T>>(p, control);
  if constexpr (sizeof(T) == 4) {
    if (takes<LevelsPath>(p, control)) return multiply_on<T, LevelsPath>(p, control);
  }
  return multiply_on_first<T, StreamedPath<T>, ShortPath<T>, DotPath<T>, InPlacePath<T>,
                           StagedPath<T>>(p, control);
}

template <class T>
Outcome multiply(const Product& p, const Control& control) {
  if constexpr (sizeof(T) == 4) {
    if (takes_integers(p)) return multiply_joined({&p, 1, false}, control);
    if (adapts_inputs(p)) return multiply_adapted(p, control, multiply_floats<T>);
  }
  if constexpr (kHasPairs<T>) {
    if (takes<PairedPath<T>>(p, control)) {
      PairCheck check{};
      const Status status = multiply_paired(p, control, check, [&](const Product& part) {
        return multiply_on<T, PairedPath<T>>(part, control, check).status;
      });
      if (!check.failed || status != Status::done) return {status, PairedPath<T>::kName};
    }
  }
  return multiply_floats<T>(p, control);
}

}  // namespace
}  // namespace xplinear
