// Rows sorted by their expert, and copies of a group's rows to and from a dense buffer.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "ops/indexed/indexed.hpp"
#include "ops/jobs.hpp"
#include "runtime/dispatch.hpp"
#include "runtime/sorting.hpp"

namespace xplinear {
namespace {

// Some of the rows that chose one expert, in their own order.
struct Group {
  Index expert;
  const Index* rows;
  Index count;
};

class Groups {
 public:
  // False if an index is out of range. Each is read once: another thread may be changing them.
  bool sort(const Choices& choices, Index rows) {
    std::vector<Index> chosen(rows);
    for (Index row = 0; row < rows; ++row) {
      Index& expert = chosen[row];
      std::memcpy(&expert, choices.index.data + offset_of(choices.index.rows, row), sizeof expert);
      if (expert < 0 || expert >= choices.experts) return false;
    }
    order_ = sorted_positions(chosen, choices.experts);
    for (const Index& row : order_) {
      if (used_.empty() || used_.back().expert != chosen[row])
        used_.push_back({chosen[row], &row, 0});
      ++used_.back().count;
    }
    return true;
  }

  // One for each expert that has rows, in the experts' order.
  const std::vector<Group>& used() const { return used_; }

 private:
  std::vector<Index> order_;
  std::vector<Group> used_;
};

inline Operand transposed(const Operand& matrix, Index columns) {
  return as_matrix(matrix.data, matrix.type, columns, matrix.step, matrix.rows.stride[0]);
}

template <class Perform>
void call_with(const void* perform, Index task, Worker& worker) {
  (*static_cast<const Perform*>(perform))(task, worker);
}

// Calls `copy(i)` for each of `count` rows, on several threads if that is worth it.
template <class Copy>
Status copy_rows(Index count, Index row_bytes, const Control& control, const Copy& copy) {
  constexpr Index kBytesForAThread = 128 << 10;
  const Index tasks = smaller(count * row_bytes / kBytesForAThread, control.threads);
  if (tasks <= 1) {
    for (Index i = 0; i < count; ++i) copy(i);
    return Status::done;
  }
  const auto perform = [&](Index task, Worker&) {
    for (Index i = count * task / tasks; i < count * (task + 1) / tasks; ++i) copy(i);
  };
  return execute({tasks, tasks, 0, false, false, call_with<decltype(perform)>, &perform}, control);
}

// Bytes from one row of a buffer to the next.
inline Index buffer_stride(Index columns, Type type) {
  return padded_stride<char>(columns * size_of(type));
}

// A group's rows as one matrix: where they lie if they are evenly spaced, or else in `buffer`.
inline Status collect(const Operand& from, Index columns, const Group& group, char* buffer,
                      const Control& control, Operand& matrix) {
  const auto offset = [&](Index i) { return offset_of(from.rows, group.rows[i]); };
  const Index size = size_of(from.type), first = offset(0);
  const Index spacing = group.count > 1 ? offset(1) - first : 0;
  Index even = smaller(group.count, 2);
  while (even < group.count && offset(even) == first + even * spacing) ++even;
  if (even == group.count) {
    matrix = as_matrix(from.data + first, from.type, group.count, spacing, from.step);
    return Status::done;
  }
  const Index stride = buffer_stride(columns, from.type);
  matrix = as_matrix(buffer, from.type, group.count, stride, size);
  return copy_rows(group.count, stride, control, [&](Index i) {
    const char* source = from.data + offset(i);
    char* target = buffer + i * stride;
    if (from.step == size) return void(std::memcpy(target, source, columns * size));
    with_constant<Index{2}, Index{4}, Index{8}>(size, [&](auto bytes) {
      for (Index k = 0; k < columns; ++k)
        std::memcpy(target + k * bytes, source + k * from.step, bytes);
    });
  });
}

}  // namespace
}  // namespace xplinear
