// The rows to look up in packed weights.
#pragma once

#include <cstring>
#include <vector>

#include "ops/prepared/packed_shape.hpp"
#include "runtime/sorting.hpp"

namespace xplinear {
namespace {

// A copy, since another thread may be changing them, and their order.
struct RowIndices {
  std::vector<Index> values, order;

  // Of int64 indices. False unless all are below m.
  bool read(const char* data, const Axes& axes, Index count, Index m) {
    values.resize(count);
    for (Index i = 0; i < count; ++i) {
      std::memcpy(&values[i], data + offset_of(axes, i), sizeof(Index));
      if (values[i] < 0 || values[i] >= m) return false;
    }
    order = sorted_positions(values, m);
    return true;
  }

  Lookup into(const View& y, const PackedShape& shape, const char* packed) const {
    Lookup call;
    call.rows = values.size(), call.indices = values.data(), call.order = order.data();
    call.weights = {packed,  shape.quantization(),    shape.code, shape.m,
                    shape.n, shape.balance_in(packed)};
    call.y = {y.data, y.type};
    return call;
  }
};

}  // namespace
}  // namespace xplinear
