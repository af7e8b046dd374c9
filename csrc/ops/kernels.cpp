// Compiled once for each instruction set; XPLINEAR_KERNELS names that set's table.

#include "runtime/kernels.hpp"

#include "ops/attention/attend.hpp"
#include "ops/elementwise.hpp"
#include "ops/lookup.hpp"
#include "ops/product/multiply.hpp"
#include "ops/rows.hpp"

namespace xplinear {
namespace {

template <class Call, Outcome (*InFloat)(const Call&, const Control&),
          Outcome (*InDouble)(const Call&, const Control&)>
Outcome by_precision(const Call& call, const Control& control) {
  return (call.y.type == Type::f64 ? InDouble : InFloat)(call, control);
}

}  // namespace

extern const Kernels XPLINEAR_KERNELS = {
    by_precision<Product, multiply<float>, multiply<double>>,
    multiply_joined,
    by_precision<Elementwise, map<float>, map<double>>,
    map_rows,
    by_precision<Attention, attend<float>, attend<double>>,
    by_precision<AttentionGradients, attend_backward<float>, attend_backward<double>>,
    by_precision<Lookup, look_up_rows<float>, look_up_rows<double>>,
    encode_rotated,
    Formats::infos,
    Formats::count,
    Activations::infos,
    Activations::count,
};

}  // namespace xplinear
