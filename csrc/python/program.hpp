// A program, which the compile backend builds from records whose attributes are read by name.
#pragma once

#include <cmath>
#include <memory>

#include "ops/prepared/execution.hpp"
#include "ops/prepared/scratch.hpp"
#include "python/operations.hpp"

namespace xplinear {
namespace {

struct Program {
  std::vector<Place> buffers;  // how each must lie
  Index first_written = 0;     // of the buffers
  std::vector<Index> scratch;  // the bytes of further buffers, which last for one call
  Index number_count = 0;
  std::vector<Step> steps;
};

// Reads a program, and checks every position in it.
class ProgramReader {
 public:
  explicit ProgramReader(Program& program) : program_(program) {}

  template <class Value>
  bool read(PyObject* object, std::vector<Value>& values) {
    PyObject* items = PySequence_Tuple(object);
    bool fine = items;
    if (fine) values.resize(PyTuple_Size(items));
    for (std::size_t i = 0; fine && i < values.size(); ++i)
      fine = read(PyTuple_GetItem(items, i), values[i]);
    Py_XDECREF(items);
    return fine;
  }

  bool are_numbers(const std::vector<Index>& positions) {
    for (const Index position : positions)
      program_.number_count = larger(program_.number_count, smaller(position, INT32_MAX) + 1);
    return are_below(positions, INT32_MAX);
  }

 private:
  template <class Value>
  bool read(PyObject* object, Value& value) {
    return parse_option(object, value);
  }

  template <class Value>
  bool field(PyObject* record, const char* name, Value& value) {
    PyObject* attribute = PyObject_GetAttrString(record, name);
    const bool fine = attribute && read(attribute, value);
    Py_XDECREF(attribute);
    return fine;
  }

  static bool are_below(const std::vector<Index>& positions, Index end) {
    for (const Index position : positions)
      if (position < 0 || position >= end) return refuse("a position is out of range");
    return true;
  }

  bool read(PyObject* object, Operation& operation) {
    const Prepared* prepared = as_prepared(object);
    if (prepared) operation = *prepared;
    return prepared;
  }

  bool read(PyObject* object, Place& place) {
    if (object == Py_None) return true;
    if (PyLong_Check(object)) {
      place.kind = Place::Kind::constant, place.type = Type::f64;
      return read(object, place.constant) && are_numbers({place.constant});
    }
    place.kind = Place::Kind::view;
    return field(object, "base", place.buffer) && field(object, "dtype", place.type) &&
           field(object, "offset", place.offset) && field(object, "shape", place.shape) &&
           field(object, "strides", place.strides) &&
           field(object, "batch_axes", place.batch_axes) &&
           field(object, "position_axes", place.position_axes) &&
           field(object, "is_packed", place.is_packed) &&
           require(
               place.shape.size() == place.strides.size() && place.shape.size() <= kMostPlaceAxes,
               "a view has too many axes, or not a stride for each") &&
           are_numbers({place.offset}) && are_numbers(place.shape) && are_numbers(place.strides) &&
           are_below({place.buffer}, program_.buffers.size() + program_.scratch.size()) &&
           are_below(place.batch_axes, place.shape.size()) &&
           are_below(place.position_axes, place.shape.size());
  }

  struct Function {
    Step& step;
  };

  bool read(PyObject* name, Function& function) {
    static constexpr PathInfo kinds[] = {{"product"}, {"attention"}, {"activation"}, {"rows"}};
    const Index kind = position_of(name, kinds, std::size(kinds));
    const Index row_function = position_of(name, kRowFunctions, std::size(kRowFunctions));
    function.step.kind = kind < 0 ? Step::Kind::rows : static_cast<Step::Kind>(kind);
    function.step.function = static_cast<RowFunction>(row_function);
    return require(kind >= 0 || row_function >= 0, "a step's function is unknown");
  }

  bool read(PyObject* object, Step& step) {
    Function function{step};
    bool fine =
        field(object, "function", function) && field(object, "operations", step.operations) &&
        field(object, "operands", step.operands) && field(object, "results", step.results) &&
        field(object, "is_gated", step.is_gated) &&
        field(object, "by_sequence", step.by_sequence) && field(object, "numbers", step.numbers) &&
        are_numbers(step.numbers) &&
        require(is_complete(step), "a step's operands or results are miscounted");
    for (const Place& y : step.results)
      fine = fine && require(y.kind == Place::Kind::view && y.buffer >= program_.first_written &&
                                 y.type != Type::f64 && kTypes[int(y.type)].is_floating,
                             "a result must be floating, and lie in a buffer that is written");
    return fine && (step.kind != Step::Kind::attend ||
                    require(step.operands[3].kind == Place::Kind::absent ||
                                step.operands[3].type == Type::boolean,
                            "a mask must be bool"));
  }

  Program& program_;
};

// Whether an array lies as the program expects. If so, `memory` spans it.
bool lies_as(const View& view, const Place& place, const std::vector<Index>& numbers,
             Memory& memory) {
  const Index size = size_of(place.type);
  memory = {view.data, size};
  if (!view.data || view.shape.ndim != Index(place.shape.size())) return false;
  for (int axis = 0; axis < view.shape.ndim; ++axis) {
    const Index length = view.shape.length[axis], stride = view.stride[axis];
    if (length != numbers[place.shape[axis]] || length < 1) return false;
    if (length > 1 && (stride != numbers[place.strides[axis]] * size || stride < 0)) return false;
    memory.bytes += (length - 1) * stride;
  }
  return reinterpret_cast<std::uintptr_t>(view.data) % size == 0;
}

bool parse_numbers(PyObject* tuple, std::vector<Index>& numbers, std::vector<double>& reals) {
  if (!require(PyTuple_Check(tuple), "numbers must come in a tuple")) return false;
  numbers.resize(PyTuple_Size(tuple), -1), reals.resize(numbers.size());
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    PyObject* number = PyTuple_GetItem(tuple, i);
    if (!parse_option(number, reals[i])) return false;
    if (!PyFloat_Check(number) &&
        !(require(std::abs(reals[i]) <= kMostElements, "a number is too large") &&
          parse_integer(number, numbers[i])))
      return false;
  }
  return true;
}

// From each batch entry's first position and number of positions.
bool parse_sequences(PyObject* tuple, std::vector<Sequence>& sequences) {
  std::vector<Index> spans;
  if (std::vector<double> unused; !parse_numbers(tuple, spans, unused)) return false;
  for (Index entry = 0, packed = 0; 2 * entry + 1 < Index(spans.size()); ++entry) {
    const Index first = spans[2 * entry], count = spans[2 * entry + 1];
    if (first < 0 || count < 0 || packed > kMostElements) return refuse("a span is impossible");
    if (count) sequences.push_back({entry, first, count, packed});
    packed += count;
  }
  return true;
}

// As `run` counts them, roughly: each result's elements, and the inputs of a product's.
double multiplications(const Execution& e) {
  double total = 0;
  for (const Step& step : e.steps) {
    const std::vector<Index>& inputs = step.operands[0].shape;
    const bool sums = step.kind <= Step::Kind::attend && !inputs.empty();
    double count = step.results.size() * (sums ? 4.0 * e.numbers[inputs.back()] : 16);
    for (const Index length : step.results[0].shape) count *= e.numbers[length];
    total += count;
  }
  return total;
}

const char* const kProgramName = "xplinear.Program";

// (numbers, spans, *buffers, threads) -> False if the buffers do not lie as they must.
PyObject* run_program(PyObject* capsule, PyObject* const* args, Py_ssize_t count) try {
  const Program& program = *static_cast<Program*>(PyCapsule_GetPointer(capsule, kProgramName));
  const Kernels* kernels = selected_kernels();
  const Index buffers = program.buffers.size();
  Index threads;
  if (!kernels || !parse_threads(args, count, buffers + 2, threads)) return nullptr;
  Execution execution{*kernels, selected_integer_tiles, program.steps, {}, {}, {}, {}};
  if (!parse_numbers(args[0], execution.numbers, execution.reals) ||
      !parse_sequences(args[1], execution.sequences) ||
      !require(Index(execution.numbers.size()) >= program.number_count, "numbers are missing"))
    return nullptr;
  execution.buffers.resize(buffers);
  for (Index i = 0; i < buffers; ++i) {
    const bool is_written = i >= program.first_written;
    Argument array;  // the caller's arguments keep its memory alive
    const bool is_array = array.parse(args[2 + i], program.buffers[i].type,
                                      is_written ? Role::written_memory : Role::memory);
    array.release();
    if (!is_array) return nullptr;
    Memory& memory = execution.buffers[i];
    if (!lies_as(array.view, program.buffers[i], execution.numbers, memory))
      return Py_NewRef(Py_False);
    if (is_written) platform::prepare_pages(memory.data, memory.bytes, array.has_buffer());
  }
  Index bytes = 0;
  const auto room = [&](Index size) {
    return round_up(larger(execution.numbers[size], 0), kCacheLine);
  };
  for (const Index size : program.scratch) bytes = smaller(bytes + room(size), kMostElements);
  const ProgramScratch scratch(bytes);
  char* next = scratch.data();
  if (!next) return PyErr_NoMemory();
  for (const Index size : program.scratch)
    execution.buffers.push_back({std::exchange(next, next + room(size)), room(size)});
  const Outcome outcome = run(execute_program, execution, multiplications(execution), threads);
  if (outcome.status == Status::out_of_range) return Py_NewRef(Py_False);
  return note_path(outcome) ? Py_NewRef(Py_True) : nullptr;
} catch (const std::exception&) {
  return PyErr_NoMemory();
}

// (buffers, the first of them that is written, scratch, steps) -> a function that runs them.
PyObject* bind_program(PyObject*, PyObject* const* args, Py_ssize_t count) try {
  static PyMethodDef method = fast("run_program", run_program, nullptr);
  auto program = std::make_unique<Program>();
  ProgramReader reader(*program);
  if (!has_arguments(count, 4, 4) || !reader.read(args[2], program->scratch) ||
      !reader.are_numbers(program->scratch) || !reader.read(args[0], program->buffers) ||
      !parse_integer(args[1], program->first_written) || !reader.read(args[3], program->steps))
    return nullptr;
  PyObject* capsule = PyCapsule_New(program.get(), kProgramName, [](PyObject* own) {
    delete static_cast<Program*>(PyCapsule_GetPointer(own, kProgramName));
  });
  if (!capsule) return nullptr;
  program.release();
  PyObject* function = PyCFunction_NewEx(&method, capsule, nullptr);
  Py_DECREF(capsule);
  return function;
} catch (const std::exception&) {
  return PyErr_NoMemory();
}

}  // namespace
}  // namespace xplinear
