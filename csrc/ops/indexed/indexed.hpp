// Products whose rows choose their weights. They are made of an instruction set's plain products,
// so this code is compiled once for all sets.
#pragma once

#include "runtime/kernels.hpp"

namespace xplinear {

// One int64 for each row, with any strides and alignment.
struct Choices {
  Operand index;  // of one column
  Index experts;
};

// y(i, :) = activation(x(i, :) wᵀ + b), with the w and b of the expert that row i chose.
struct IndexedProduct {
  const Kernels* kernels;
  Choices choices;
  Product all;  // of every row
  // Changes a copy of `all` into the product with one expert's weights. Any thread may call it.
  void (*aim)(const void* context, Index expert, Product&);
  const void* context;
};

// y(e, :, :) = Σ left(i, :)ᵀ right(i, :) and sums(e, :) = Σ dz(i, :), over the rows that chose e.
struct IndexedGradient {
  const Kernels* kernels;
  Choices choices;
  Index rows, left_columns, right_columns;
  Operand left, right;
  bool dz_is_left;
  Output y, sums;  // either may be absent
  ActivationCode identity;
};

// An index out of range gives Status::out_of_range, before anything is read or written.
Outcome multiply_indexed(const IndexedProduct&, const Control&);
Outcome sum_indexed(const IndexedGradient&, const Control&);

}  // namespace xplinear
