// A program: prepared operations that run one after another, on views of a few buffers. Every
// length, stride, offset and constant is a position in a table of numbers, so one program serves
// all shapes.
#pragma once

#include <vector>

#include "ops/prepared/operation.hpp"
#include "runtime/rows.hpp"

namespace xplinear {
namespace {

constexpr int kMostPlaceAxes = 12;

// Where a step finds an operand or puts a result. It may also be a constant, or absent.
struct Place {
  enum class Kind { absent, constant, view } kind = Kind::absent;
  Index constant = 0;
  Type type = Type::f32;
  Index buffer = 0, offset = 0;       // the offset counts bytes
  std::vector<Index> shape, strides;  // and the strides elements
  // For a step that runs a sequence at a time. A packed view has one batch entry, whose positions
  // are those of all the sequences, end to end.
  std::vector<Index> batch_axes, position_axes;
  bool is_packed = false;
};

constexpr int kMostJoined = 4;

struct Step {
  enum class Kind {
    multiply,  // (X, W, b, W, b, ...), with an operation and a result for each W
    attend,    // (Q, K, V, mask, bias, sinks)
    activate,  // (Z)
    look_up,   // (indices, packed), with int64 indices as float64 of shape (..., 1)
    rows       // as `function` says; a norm's second result is its sum
  } kind;
  RowFunction function;
  std::vector<Operation> operations;
  std::vector<Place> operands, results;
  std::vector<Index> numbers;  // a norm's epsilon, or attention's scale, lowest and highest
  bool is_gated = false;       // the first of two results is multiplied by the second
  bool by_sequence = false;
};

// Whether the step has as many operations, operands and results as its kind reads.
inline bool is_complete(const Step& step) {
  const Index operations = step.operations.size(), operands = step.operands.size(),
              results = step.results.size();
  if (step.kind == Step::Kind::multiply)
    return operations >= 1 && operations <= kMostJoined && operands == 1 + 2 * operations &&
           results == operations && (!step.is_gated || operations == 2);
  if (step.kind == Step::Kind::rows)
    return operands >= kRowFunctions[static_cast<int>(step.function)].needed_operands &&
           operands <= kRowOperands && results >= 1 && results <= 2 &&
           step.numbers.size() == (step.function >= RowFunction::layer_norm);
  const bool attends = step.kind == Step::Kind::attend;
  return operations == 1 && results == 1 &&
         operands == (attends                            ? 6
                      : step.kind == Step::Kind::look_up ? 2
                                                         : 1) &&
         step.numbers.size() == (attends ? 3 : 0);
}

struct Memory {
  char* data;
  Index bytes;
};

// The positions of one batch entry that are computed, and where they lie once packed.
struct Sequence {
  Index entry, first, count, packed_first;
};

// One call of a program.
struct Execution {
  const Kernels& kernels;
  const IntegerTiles* integer_tiles;
  const std::vector<Step>& steps;
  std::vector<Index> numbers;  // -1 for those that are not whole
  std::vector<double> reals;   // the same table
  std::vector<Memory> buffers;
  std::vector<Sequence> sequences;
};

}  // namespace
}  // namespace xplinear
