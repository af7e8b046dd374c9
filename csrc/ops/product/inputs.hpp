// Rows of X as the tiles need them: in place where they can be, else staged in scratch.
#pragma once

#include "ops/product/adapted.hpp"
#include "ops/product/strip.hpp"
#include "tiles/dot_tiles.hpp"

namespace xplinear {
namespace {

struct InputWishes {
  bool aligned;  // worth a copy, if that is made only once for a block
  bool paired;   // as bfloat16, two in a word; X in float32 is taken to hold such words already
};

template <class T>
class Inputs {
 public:
  XPLINEAR_ONE_COPY Inputs(const Product& p, const Blocking& block, InputWishes wishes,
                           ScratchLayout& scratch)
      : p_(p), paired_(wishes.paired) {
    whole_rows_ = p.adaptation || block.rows * p.n * Index{sizeof(T)} <= most_staged_bytes();
    stride_ = padded_stride<T>(p.adaptation  ? round_up(p.n, kRotated)
                               : whole_rows_ ? p.n
                                             : block.depth);
    staged_ = p.adaptation || !can_be_read_in_place() || (wishes.aligned && whole_rows_);
    starts_ = scratch.reserve<T>(p.adaptation ? block.rows : 0);
    const Index rows = whole_rows_ ? block.rows : smaller(kStrip, block.rows);
    x_ = scratch.reserve<T>(staged_ ? rows * stride_ : 0);
  }

  void begin_task(const Region& y, Index row_block, Worker& worker) const {
    if (!staged_ || !whole_rows_ || worker.staged == row_block) return;
    worker.staged = row_block;
    if constexpr (sizeof(T) == 4) {
      for (Index row = 0; p_.adaptation && row < y.rows; ++row) {
        T& start = starts_.in(worker)[row];
        start = adapt_row(p_.x, *p_.adaptation, y.row + row, x_.in(worker) + row * stride_);
        if (!__builtin_isfinite(start))
          __atomic_store_n(&p_.adaptation->met_special, true, __ATOMIC_RELAXED);
      }
    }
    if (p_.adaptation) return;
    gather(p_.x, {y.batch, y.row, y.rows, 0, p_.n}, x_.in(worker), stride_);
    if (paired_) narrow_to_pairs(x_.in(worker), stride_, y.rows, p_.n);
  }

  XPLINEAR_ONE_COPY Strip<T> strip(const Region& y, const Slice& slice, Index row, Index rows,
                                   Worker& worker) const {
    if (!staged_) {
      const Strided x = matrix_of(p_.x, y.batch).from(y.row + row, slice.k >> paired_);
      return {y,
              slice,
              row,
              rows,
              reinterpret_cast<const T*>(x.data),
              x.row_stride / Index{sizeof(T)},
              false};
    }
    T* x = x_.in(worker);
    if (whole_rows_)
      x += row * stride_ + slice.k;
    else
      gather(p_.x, {y.batch, y.row + row, rows, slice.k, slice.depth}, x, stride_);
    const bool is_balanced = p_.adaptation && p_.adaptation->balance;
    return {y, slice,   row,  rows,
            x, stride_, true, is_balanced ? starts_.in(worker) + row : nullptr};
  }

 private:
  bool can_be_read_in_place() const {
    const Operand& x = p_.x;
    if (x.rows.count > 1 || x.step != sizeof(T) || !matrix_of(x, 0).template holds<T>())
      return false;
    for (int axis = 0; axis < x.batch.count; ++axis)
      if (x.batch.stride[axis] % Index{sizeof(T)}) return false;
    return true;
  }

  const Product& p_;
  bool paired_, staged_, whole_rows_;
  Index stride_;
  Buffer<T> x_, starts_;
};

}  // namespace
}  // namespace xplinear
