// Compiled once for each instruction set; XPLINEAR_KERNELS names that set's table.

// GCC 12 warns of the undefined vectors in its own AVX-512 intrinsics (its bug 105593).
#if defined(__AVX512F__) && !defined(__clang__) && __GNUC__ == 12
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "attention.hpp"
#include "elementwise.hpp"
#include "product.hpp"

namespace xplinear {
namespace {

template <class Call, Status (*InFloat)(const Call&, const Control&),
          Status (*InDouble)(const Call&, const Control&)>
Status by_precision(const Call& call, const Control& control) {
  return (call.y.type == Type::f64 ? InDouble : InFloat)(call, control);
}

}  // namespace

const Kernels XPLINEAR_KERNELS = {
    by_precision<Product, multiply<float>, multiply<double>>,
    by_precision<Elementwise, map<float>, map<double>>,
    by_precision<Attention, attend<float>, attend<double>>,
};

}  // namespace xplinear
