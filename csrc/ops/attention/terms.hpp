// A bias, a mask or sinks, as the type of the scores.
#pragma once

#include <limits>

#include "ops/jobs.hpp"
#include "tiles/gather.hpp"

namespace xplinear {
namespace {

template <class T>
class Terms {
 public:
  Terms(const Attention& call, ScratchLayout& scratch, Index most)
      : terms_(scratch.reserve<T>(most)),
        wide_(scratch.reserve<double>(is_wider(call.bias) || is_wider(call.sinks) ? most : 0)) {}

  T* buffer(const Worker& worker) const { return terms_.in(worker); }

  // The next call overwrites them.
  XPLINEAR_ONE_COPY const T* of(const Strided& from, Index rows, Index columns, Index stride,
                                const Worker& worker) const {
    T* terms = buffer(worker);
    if (sizeof(T) == 4 && from.type == Type::f64)
      gather_saturating(from, rows, columns, terms, stride, wide_.in(worker));
    else
      gather(from, rows, columns, terms, stride);
    return terms;
  }

 private:
  static bool is_wider(const Operand& operand) {
    return sizeof(T) == 4 && operand.data && operand.type == Type::f64;
  }

  // A finite bias must not round to -inf, which would hide its key.
  static void gather_saturating(const Strided& from, Index rows, Index columns, T* to, Index stride,
                                double* wide) {
    const F64 highest = splat<double>(std::numeric_limits<T>::max());
    gather(from, rows, columns, wide, stride);
    for (Index row = 0; row < rows; ++row, wide += stride, to += stride) {
      for (Index i = 0; i < round_up(columns, kLanes<T>); i += kLanes<double>) {
        const F64 term = i < columns ? load<double>(wide + i) : F64{};
        const F64 below = highest < term ? highest : term,
                  within = -highest > below ? -highest : below;
        write(to + i, __builtin_convertvector(term - term == 0 ? within : term,
                                              Vector<T, kLanes<double> * sizeof(T)>));
      }
    }
  }

  Buffer<T> terms_;
  Buffer<double> wide_;
};

}  // namespace
}  // namespace xplinear
