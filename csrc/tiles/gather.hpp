// Copy blocks of any type and strides into aligned rows of T: packing, staging and transposing.
#pragma once

#include "isa/simd.hpp"
#include "runtime/calls.hpp"
#include "runtime/dispatch.hpp"

namespace xplinear {
namespace {

// A strided matrix; strides are in bytes.
struct Strided {
  const char* data;
  Type type;
  Index row_stride, column_stride;

  Strided transposed() const { return {data, type, column_stride, row_stride}; }
  Strided from(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, type, row_stride, column_stride};
  }
  // Whether a T* may address it.
  template <class T>
  bool holds() const {
    const Index bits = reinterpret_cast<std::intptr_t>(data) | row_stride | column_stride;
    return type == kTypeOf<T> && bits % Index{sizeof(T)} == 0;
  }
};

// One matrix of an operand whose rows are a single axis.
inline Strided matrix_of(const Operand& operand, Index batch) {
  return {operand.data + offset_of(operand.batch, batch), operand.type, operand.rows.stride[0],
          operand.step};
}

template <class T, Type Stored>
XPLINEAR_ONE_COPY void gather_along_rows(const Strided from, Index rows, Index columns, T* to,
                                         Index stride) {
  constexpr Index lanes = kLanes<T>, size = size_of(Stored);
  for (Index row = 0; row < rows; ++row, to += stride) {
    const char* source = from.data + row * from.row_stride;
    Index column = 0;
    for (; column + lanes <= columns; column += lanes)
      write(to + column, load<T, Stored>(source + column * size));
    if (column < columns)
      write(to + column, load_first<T, Stored>(source + column * size, columns - column));
  }
}

// Writes the first `height` rows of the transpose of `lanes` rows, `step` bytes apart.
template <class T, Type Stored>
XPLINEAR_ONE_COPY void transpose_square(const char* from, Index step, Index height, T* to,
                                        Index stride) {
  Vec<T> square[kLanes<T>];
  XPLINEAR_UNROLL
  for (int i = 0; i < kLanes<T>; ++i, from += step) square[i] = load<T, Stored>(from);
  transpose<T>(square);
  XPLINEAR_UNROLL
  for (int i = 0; i < kLanes<T>; ++i, to += stride) {
    if (i == height) break;
    write(to, square[i]);
  }
}

template <class T, Type Stored>
void gather_along_columns(const Strided from, Index rows, Index columns, T* to, Index stride) {
  constexpr Index lanes = kLanes<T>;
  // Edges, and types that have no widening load, go through a copy.
  constexpr bool is_common = Stored == kTypeOf<T> || (sizeof(T) == 4 && size_of(Stored) == 2);
  alignas(64) T copy[lanes * lanes];
  for (Index column = 0; column < columns; column += lanes) {
    const Index width = smaller(lanes, columns - column);
    _Pragma("GCC unroll 1") for (Index i = width; i < lanes; ++i) write(copy + i * lanes, Vec<T>{});
    for (Index row = 0; row < rows; row += lanes) {
      const Index height = smaller(lanes, rows - row);
      const Strided square = from.from(row, column).transposed();
      T* target = to + row * stride + column;
      if constexpr (is_common) {
        if (width == lanes && height == lanes) {
          transpose_square<T, Stored>(square.data, square.row_stride, lanes, target, stride);
          continue;
        }
      }
      gather_along_rows<T, Stored>(square, width, height, copy, lanes);
      transpose_square<T, kTypeOf<T>>(reinterpret_cast<char*>(copy), sizeof(Vec<T>), height, target,
                                      stride);
    }
  }
}

template <class T, Type Stored>
void gather_one_by_one(const Strided from, Index rows, Index columns, T* to, Index stride) {
  for (Index row = 0; row < rows; ++row, to += stride) {
    if (columns % kLanes<T>) write(to + columns - columns % kLanes<T>, Vec<T>{});
    const char* source = from.from(row, 0).data;
    _Pragma("GCC unroll 4") for (Index column = 0; column < columns;
                                 ++column, source += from.column_stride) to[column] =
        load_one<T, Stored>(source);
  }
}

template <class T>
constexpr int kPiece = 16 / sizeof(T);

// `columns[i]` becomes element i of the rows that start at `w`, `stride` bytes apart.
template <class T>
XPLINEAR_INLINE void load_columns(const char* w, Index stride, Vec<T>* columns) {
  XPLINEAR_UNROLL
  for (int i = 0; i < kPiece<T>; ++i)
    columns[i] = (Vec<T>)load_pieces(w + i * stride, kPiece<T> * stride);
  transpose<T, 1, kPiece<T>>(columns);
}

// For up to 4 rows whose columns adjoin. It reads a little past each column, so it leaves the last
// ones, and returns how many it took.
template <class T>
Index gather_few_rows(const Strided from, Index rows, Index columns, T* to, Index stride) {
  Index column = 0;
  for (; column + kLanes<T> + kPiece<T> <= columns; column += kLanes<T>) {
    for (Index row = 0; row < rows; row += kPiece<T>) {
      Vec<T> piece[kPiece<T>];
      load_columns<T>(from.from(row, column).data, from.column_stride, piece);
      XPLINEAR_UNROLL
      for (int i = 0; i < kPiece<T>; ++i)
        if (row + i < rows) write(to + (row + i) * stride + column, piece[i]);
    }
  }
  return column;
}

// Rows of `to` are `stride` apart, and are padded with zeros to whole vectors. Transposing squares
// repays only where over a quarter of each is wanted.
template <class T>
XPLINEAR_ONE_COPY void gather(const Strided& whole, Index rows, Index columns, T* to,
                              Index stride) {
  const bool has_few_rows = rows > 1 && rows <= 4 && whole.type == kTypeOf<T> &&
                            whole.row_stride == sizeof(T) &&
                            whole.column_stride == rows * whole.row_stride;
  const Index taken = has_few_rows ? gather_few_rows(whole, rows, columns, to, stride) : 0;
  const Strided from = whole.from(0, taken);
  columns -= taken, to += taken;
  const Type type = from.type == Type::boolean ? Type::i8 : from.type;
  with_constant<Type::f32, Type::f64, Type::f16, Type::bf16, Type::i8>(type, [&](auto stored) {
    if (from.column_stride == size_of(stored))
      gather_along_rows<T, stored>(from, rows, columns, to, stride);
    else if (from.row_stride == size_of(stored) && 4 * smaller(rows, columns) > kLanes<T>)
      gather_along_columns<T, stored>(from, rows, columns, to, stride);
    else
      gather_one_by_one<T, stored>(from, rows, columns, to, stride);
  });
}

// A rectangle of one matrix in a batch.
struct Region {
  Index batch, row, rows, column, columns;
};

// The same for an operand whose rows may span several axes. An absent one gives zeros.
template <class T>
XPLINEAR_ONE_COPY void gather(const Operand& from, const Region& region, T* to, Index stride) {
  if (!from.data) {
    for (Index row = 0; row < region.rows; ++row)
      for (Index column = 0; column < region.columns; column += kLanes<T>)
        write(to + row * stride + column, Vec<T>{});
    return;
  }
  const char* matrix = from.data + offset_of(from.batch, region.batch) + region.column * from.step;
  const int inner = from.rows.count - 1;
  for (Index done = 0, run; done < region.rows; done += run) {
    const Index row = region.row + done;
    run = region.rows - done;
    if (inner > 0) run = smaller(run, from.rows.length[inner] - row % from.rows.length[inner]);
    const Strided block{matrix + offset_of(from.rows, row), from.type, from.rows.stride[inner],
                        from.step};
    gather(block, run, region.columns, to + done * stride, stride);
  }
}

}  // namespace
}  // namespace xplinear
