// Running a call: the number of threads, the GIL and interrupts.
#pragma once

#include <atomic>
#include <chrono>
#include <utility>

#include "platform/system.hpp"
#include "python/arguments.hpp"
#include "python/machine.hpp"
#include "runtime/pool.hpp"
#include "runtime/pool/rehearsal.hpp"
#include "runtime/team.hpp"

namespace xplinear {
namespace {

std::atomic<int> threads{1};                // for a call that names no number
std::atomic<int> most_threads{1};           // for one that does
thread_local int limit_of_this_thread = 0;  // 0 for none
std::atomic<int> usable_cpus{1};
std::atomic<unsigned long> main_thread{0};

// Work is in multiplications, of which a core does 15,000 to 40,000 in a microsecond.
// Below this a call needs no second thread.
constexpr double kLeastSharedWork = 1 << 14;
// Handing the GIL to a waiting thread and back takes as long as this much.
constexpr double kWorkOfAHandOver = 1 << 18;

// A call that fills every CPU leaves none for the thread that would take the GIL, so a short one
// keeps it, and callers take turns.
template <class Call>
double most_work_with_gil(const Call&, int cpus) {
  return smaller(cpus, 16) * (1 << 20);
}

// With few rows, turns also let each core keep its own part of W in its caches. Integers get
// through four times the work in that time.
double most_work_with_gil(const Product& call, int cpus) {
  return smaller(cpus * (call.rows <= 4 || call.integer_tiles ? 4 : 1), 16) * (1 << 20);
}

bool has_pending_interrupt(void* context) {
  PyThreadState*& state = *static_cast<PyThreadState**>(context);
  PyEval_RestoreThread(state);
  const bool raised = PyErr_CheckSignals() != 0;
  state = PyEval_SaveThread();
  return raised;
}

// `asked` is the caller's own number of threads, or 0.
template <class Call>
Outcome run(Outcome (*kernel)(const Call&, const Control&), const Call& call, double work,
            Index asked) {
  Control control{1, nullptr, nullptr};
  control.forced_path = forced_path.load(std::memory_order_relaxed);
  bool is_main = false, keeps_gil = true;
  if (work >= kLeastSharedWork) {
    const int most = most_threads;
    control.threads = asked > 0 ? static_cast<int>(smaller(asked, most)) : threads.load();
    if (const int limit = limit_of_this_thread; limit > 0 && limit < control.threads)
      control.threads = limit;
    is_main = PyThread_get_thread_ident() == main_thread;
    control.uses_team =
        control.threads == asked && asked > 1 && has_team() && prefers_team(asked, is_main);
    const int usable = usable_cpus;
    keeps_gil =
        work < (control.threads >= usable ? most_work_with_gil(call, usable) : kWorkOfAHandOver);
  }
  PyThreadState* state = keeps_gil ? nullptr : PyEval_SaveThread();
  // Only the main thread handles signals. Another must not touch the GIL while workers use its
  // stack: at interpreter exit it would never come back.
  if (state && is_main) control.should_stop = has_pending_interrupt, control.context = &state;
  const Outcome outcome = kernel(call, control);
  if (state) PyEval_RestoreThread(state);
  if (outcome.status == Status::out_of_memory)
    PyErr_SetString(PyExc_MemoryError, "The kernel could not allocate its few MiB of buffers.");
  return outcome;
}

PyObject* get_threads(PyObject*, PyObject*) { return PyLong_FromLong(threads); }

PyObject* set_threads(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Index usual, most, usable;
  if (!has_arguments(count, 1, 3) || !parse_integer(args[0], usual) ||
      !parse_integer(args[smaller(1, count - 1)], most) || !parse_integer(args[count - 1], usable))
    return nullptr;
  threads = static_cast<int>(clamped(usual, 1, 1 << 16));
  most_threads = static_cast<int>(clamped(most, 1, 1 << 16));
  usable_cpus = static_cast<int>(clamped(usable, 1, 1 << 16));
  set_capacity(most_threads);
  return Py_NewRef(Py_None);
}

PyObject* borrow_team_of(PyObject*, PyObject* library_path) {
  const char* path = PyBytes_AsString(library_path);
  return path ? PyBool_FromLong(borrow_team(path)) : nullptr;
}

PyObject* count_cpus(PyObject*, PyObject*) {
  return PyLong_FromLong(platform::count_usable_cpus());
}

PyObject* limit_this_thread(PyObject*, PyObject* count) {
  const long value = PyLong_AsLong(count);
  if (value == -1 && PyErr_Occurred()) return nullptr;
  return PyLong_FromLong(std::exchange(limit_of_this_thread, static_cast<int>(value)));
}

PyObject* rehearse(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 2, 2)) return nullptr;
  Rehearsal rehearsal{args[1] == Py_True, {}};
  rehearsal.tasks.resize(1 << 10), rehearsal.tasks.clear();  // so that no task waits for a page
  rehearse_into(&rehearsal);
  const auto start = std::chrono::steady_clock::now();
  PyObject* result = PyObject_CallNoArgs(args[0]);
  const std::chrono::duration<double> whole = std::chrono::steady_clock::now() - start;
  rehearse_into(nullptr);
  PyObject* tasks = result ? PyList_New(0) : nullptr;
  Py_XDECREF(result);
  for (const auto& [job, stretch, seconds] : rehearsal.tasks) {
    if (!tasks) break;
    PyObject* task = Py_BuildValue("nnd", Py_ssize_t(job), Py_ssize_t(stretch), seconds);
    if (!task || PyList_Append(tasks, task) != 0) Py_CLEAR(tasks);
    Py_XDECREF(task);
  }
  return tasks ? Py_BuildValue("dN", whole.count(), tasks) : nullptr;
}

PyObject* set_main_thread(PyObject*, PyObject* identifier) {
  main_thread = PyLong_AsUnsignedLong(identifier);
  return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

}  // namespace
}  // namespace xplinear
