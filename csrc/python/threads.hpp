// Running a call: the number of threads, the GIL and interrupts.
#pragma once

#include <atomic>
#include <utility>

#include "python/arguments.hpp"

namespace xplinear {
namespace {

std::atomic<int> threads{1};
thread_local int limit_of_this_thread = 0;  // 0 for none
std::atomic<unsigned long> main_thread{0};

// Below this many multiplications, about a microsecond, handing over the GIL is the greater part.
constexpr double kLeastWorkWithoutGil = 1 << 14;

bool has_pending_interrupt(void* context) {
  PyThreadState*& state = *static_cast<PyThreadState**>(context);
  PyEval_RestoreThread(state);
  const bool raised = PyErr_CheckSignals() != 0;
  state = PyEval_SaveThread();
  return raised;
}

// `limit` is the caller's own number of threads, or 0.
template <class Call>
Outcome run(Outcome (*kernel)(const Call&, const Control&), const Call& call, double work,
            Index limit) {
  Control control{1, nullptr, nullptr};
  Outcome outcome;
  if (work < kLeastWorkWithoutGil) {
    outcome = kernel(call, control);
  } else {
    control.threads = threads;
    for (const Index cap : {limit, Index{limit_of_this_thread}})
      if (cap > 0 && cap < control.threads) control.threads = static_cast<int>(cap);
    PyThreadState* state = PyEval_SaveThread();
    // Only the main thread handles signals. Another must not touch the GIL while workers use its
    // stack: at interpreter exit it would never come back.
    if (PyThread_get_thread_ident() == main_thread)
      control.should_stop = has_pending_interrupt, control.context = &state;
    outcome = kernel(call, control);
    PyEval_RestoreThread(state);
  }
  if (outcome.status == Status::out_of_memory)
    PyErr_SetString(PyExc_MemoryError, "The kernel could not allocate its few MiB of buffers.");
  return outcome;
}

PyObject* get_threads(PyObject*, PyObject*) { return PyLong_FromLong(threads); }

PyObject* set_threads(PyObject*, PyObject* count) {
  const long value = PyLong_AsLong(count);
  if (value == -1 && PyErr_Occurred()) return nullptr;
  threads = static_cast<int>(clamped(value, 1, 1 << 16));
  Py_RETURN_NONE;
}

PyObject* limit_this_thread(PyObject*, PyObject* count) {
  const long value = PyLong_AsLong(count);
  if (value == -1 && PyErr_Occurred()) return nullptr;
  return PyLong_FromLong(std::exchange(limit_of_this_thread, static_cast<int>(value)));
}

PyObject* set_main_thread(PyObject*, PyObject* identifier) {
  main_thread = PyLong_AsUnsignedLong(identifier);
  return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

}  // namespace
}  // namespace xplinear
