// What lies between a model's products: arithmetic, norms and rotary positions, a row at a time.
#pragma once

#include <utility>

#include "ops/jobs.hpp"
#include "runtime/rows.hpp"
#include "tiles/epilogue.hpp"

namespace xplinear {
namespace {

// The lanes of one vector of a row. The last may be partial, and reads as zeros beyond the row.
template <bool IsWhole>
struct RowLanes {
  Index column, count;

  XPLINEAR_INLINE F32 of(const float* row) const {
    if constexpr (IsWhole) return load<float>(row + column);
    return load_first<float>(reinterpret_cast<const char*>(row + column), count);
  }
  XPLINEAR_INLINE void put(float* row, F32 values) const {
    if constexpr (IsWhole) return store<float>(row + column, values);
    store_first<float, Type::f32>(row + column, values, count);
  }
  XPLINEAR_INLINE F32 only(F32 values) const {
    if constexpr (IsWhole) return values;
    return load_first<float>(reinterpret_cast<const char*>(&values), count);
  }
};

template <class Use>
XPLINEAR_INLINE void along_row(Index columns, Use use) {
  Index column = 0;
  for (; column + kLanes<float> <= columns; column += kLanes<float>) use(RowLanes<true>{column, 0});
  if (column < columns) use(RowLanes<false>{column, columns - column});
}

// An operand's or a result's rows as floats: in place where they are floats that adjoin, and else
// through a buffer.
class FloatRow {
 public:
  FloatRow(const Operand& operand, Index column, Index columns, float* buffer)
      : operand_(operand), column_(column), columns_(columns), buffer_(buffer) {
    const auto address = reinterpret_cast<std::uintptr_t>(operand.data);
    is_direct_ = operand.type == Type::f32 && operand.step == 4 && address % 4 == 0;
  }

  // Null if the operand is absent.
  XPLINEAR_INLINE const float* read(Index row) {
    if (!operand_.data) return nullptr;
    const char* source = start_of(row);
    if (is_direct_) return reinterpret_cast<const float*>(source);
    if (std::exchange(buffered_, source) != source) widen(source);
    return buffer_;
  }

  // Where to compute a row of a result, before `commit`.
  XPLINEAR_INLINE float* room(Index row) const {
    return is_direct_ && operand_.data ? reinterpret_cast<float*>(start_of(row)) : buffer_;
  }

  XPLINEAR_INLINE void commit(Index row) const {
    if (!is_direct_ && operand_.data) narrow(start_of(row));
  }

 private:
  XPLINEAR_INLINE char* start_of(Index row) const {
    return const_cast<char*>(operand_.data) + offset_of(operand_.rows, row) +
           column_ * operand_.step;
  }

  XPLINEAR_ONE_COPY void widen(const char* source) const {
    const Index step = operand_.step;
    gather(Strided{source, operand_.type, 0, step}, 1, step ? columns_ : 1, buffer_, 0);
    if (step) return;
    const F32 repeated = splat(buffer_[0]);
    for (Index i = 0; i < columns_; i += kLanes<float>) write(buffer_ + i, repeated);
  }

  XPLINEAR_ONE_COPY void narrow(char* target) const {
    with_result_type<float>(operand_.type, [&](auto stored) {
      const Index step = operand_.step, run = step == size_of(stored) ? kLanes<float> : 1;
      for (Index i = 0; i < columns_; i += run) {
        const F32 values = run > 1 ? load<float>(buffer_ + i) : splat(buffer_[i]);
        store_first<float, stored>(target + i * step, values, smaller(run, columns_ - i));
      }
    });
  }

  const Operand& operand_;
  const Index column_, columns_;
  float* const buffer_;
  const char* buffered_ = nullptr;
  bool is_direct_;
};

class RowPlan {
 public:
  static constexpr const char* kName = "rows";
  ScratchLayout scratch;
  Index tasks;

  explicit RowPlan(const RowCall& call) : call_(call) {
    columns_ = is_elementwise(call.function) ? even_block(call.columns, kBlock, kLanes<float>)
                                             : round_up(call.columns, kLanes<float>);
    rows_ = larger(kBlock / columns_, 1);
    column_blocks_ = ceil_div(call.columns, columns_);
    tasks = ceil_div(call.rows, rows_) * column_blocks_;
    buffers_ = scratch.reserve<float>((kRowOperands + 2) * columns_);
  }

  void perform(Index task, Worker& worker) const {
    const Index first = task / column_blocks_ * rows_, column = task % column_blocks_ * columns_;
    const Index end = smaller(first + rows_, call_.rows);
    const Index columns = smaller(columns_, call_.columns - column);
    const auto rows_of = [&](const Operand& operand, int place) {
      return FloatRow(operand, column, columns, buffers_.in(worker) + place * columns_);
    };
    const Operand* given = call_.operands;
    FloatRow a = rows_of(given[0], 0), b = rows_of(given[1], 1), c = rows_of(given[2], 2),
             d = rows_of(given[3], 3), y = rows_of(call_.y, 4), sum = rows_of(call_.sum, 5);
    for (Index row = first; row < end; ++row) {
      float* to = y.room(row);
      if (is_elementwise(call_.function)) {
        combine(a.read(row), b.read(row), to, columns);
      } else if (call_.function == RowFunction::rotary) {
        rotate(a.read(row), b.read(row), c.read(row), to, columns / 2);
      } else {
        normalize(a.read(row), b.read(row), c.read(row), d.read(row), sum.room(row), to);
        sum.commit(row);
      }
      y.commit(row);
    }
  }

 private:
  static constexpr Index kBlock = 4096;  // elements

  XPLINEAR_INLINE void combine(const float* a, const float* b, float* y, Index columns) const {
    using F = RowFunction;
    with_constant<F::copy, F::add, F::subtract, F::multiply, F::divide>(
        call_.function, [&](auto function) {
          along_row(columns, [&](auto lanes) {
            F32 values = lanes.of(a);
            if constexpr (function == F::add) values += lanes.of(b);
            if constexpr (function == F::subtract) values -= lanes.of(b);
            if constexpr (function == F::multiply) values *= lanes.of(b);
            if constexpr (function == F::divide) values /= lanes.of(b);
            lanes.put(y, values);
          });
        });
  }

  static XPLINEAR_INLINE void rotate(const float* x, const float* cos, const float* sin, float* y,
                                     Index half) {
    along_row(half, [&](auto lanes) {
      const F32 low = lanes.of(x), high = lanes.of(x + half);
      lanes.put(y, low * lanes.of(cos) - high * lanes.of(sin));
      lanes.put(y + half, high * lanes.of(cos + half) + low * lanes.of(sin + half));
    });
  }

  // The variance has a pass of its own, so that a large mean costs it no digits.
  XPLINEAR_INLINE void normalize(const float* x, const float* residual, const float* weight,
                                 const float* bias, float* sum, float* y) const {
    const Index columns = call_.columns;
    const bool centres = call_.function == RowFunction::layer_norm;
    F32 totals{}, squares{};
    if (residual) {
      along_row(columns, [&](auto lanes) {
        const F32 values = lanes.of(x) + lanes.of(residual);
        lanes.put(sum, values), totals += values;
      });
      x = sum;
    } else if (centres) {
      along_row(columns, [&](auto lanes) { totals += lanes.of(x); });
    }
    const float mean = centres ? sum_of_lanes(totals) / columns : 0;
    along_row(columns, [&](auto lanes) {
      const F32 centred = lanes.only(lanes.of(x) - mean);
      squares = fma(centred, centred, squares);
    });
    const float factor = 1 / __builtin_sqrtf(sum_of_lanes(squares) / columns + call_.epsilon);
    along_row(columns, [&](auto lanes) {
      F32 values = (lanes.of(x) - mean) * factor;
      if (weight) values *= lanes.of(weight);
      if (bias) values += lanes.of(bias);
      lanes.put(y, values);
    });
  }

  const RowCall& call_;
  Index rows_, columns_, column_blocks_;
  Buffer<float> buffers_;
};

inline Outcome map_rows(const RowCall& call, const Control& control) {
  const double each = is_elementwise(call.function) ? 12 : 24;
  return launch(RowPlan(call), each * call.rows * ceil_div(call.columns, kLanes<float>), control);
}

}  // namespace
}  // namespace xplinear
