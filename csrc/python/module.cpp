// The Python module. docs/kernel.md describes its functions.
#include <Python.h>

#include "python/attention.hpp"
#include "python/encoding.hpp"
#include "python/indexed.hpp"
#include "python/program.hpp"
#include "python/recycling.hpp"
#include "python/shortcuts.hpp"

namespace xplinear {
namespace {

// Each but the first also takes a number of threads.
PyMethodDef operation_methods[] = {
    {"replace", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(replace_options)),
     METH_VARARGS | METH_KEYWORDS, "(**options) -> another operation"},
    fast("multiply", multiply, "(X, W, b, Y): Y = activation(X W' + b)"),
    fast("multiply_stacked", multiply_stacked, "(X, W, index, b, Y) -> in range"),
    fast("multiply_listed", multiply_listed, "(operations, X, packeds, index, biases, Y)"),
    fast("sum_by_expert", sum_by_expert, "(X, dZ, index, dW, db) -> in range"),
    fast("look_up", look_up, "(packed, m, n, indices, Y): rows of W"),
    fast("finish", map<false>, "(Z, b, Y): Y = activation(Z + b)"),
    fast("pull_back", map<true>, "(Z, dY, dZ): dZ = dY * activation'(Z)"),
    fast("attend", attend, "(Q, K, V, mask, bias, sinks, saved, Y)"),
    fast("attend_backward", attend_backward, "As attend, with dQ, dK, dV, dbias, dsinks, dY for Y"),
    {nullptr, nullptr, 0, nullptr},
};

PyMethodDef methods[] = {
    fast("bind_repeat", bind_repeat,
         "(plans, tag, operands, free) -> a function that makes a call whose plan was kept"),
    fast("bind_program", bind_program, "(buffers, first written, scratch, steps) -> a function"),
    fast("bind_recycling", bind_recycling, "(numpy.empty, NumPy's C table) -> empty(shape, dtype)"),
    fast("fingerprint", fingerprint, "(tag, operands, free, is exact, *arguments): a key, or None"),
    fast("know_tensors", know_tensors,
         "(types, DLPack exchange capsule, questions, usual state) -> whether it can"),
    fast("are_readable", are_readable, "(*tensors or None): whether all are plain and in memory"),
    fast("are_usual", are_usual, "(*tensors or None): are_readable, and torch in its usual state"),
    {"know_numpy", know_numpy, METH_O, "Name numpy.ndarray."},
    fast("packed_size", packed_size, "(format, m, n): the bytes of a buffer for packed weights"),
    fast("encode", encode, "(format, W, *parts[, threads]) -> whether the format holds W"),
    fast("clear", clear, "(packed[, threads]): fill it with zeros"),
    {"can_encode", can_encode, METH_O, "Whether `encode` knows this format."},
    fast("pack", transfer_rows<true>, "(format, packed, m, n, first_row, *parts[, threads])"),
    fast("unpack", transfer_rows<false>, "(format, packed, m, n, first_row, *parts[, threads])"),
    {"last_path", last_path, METH_NOARGS, "That of this thread's last product or attention."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "Those that this CPU runs, best first."},
    {"select", select, METH_O, "Use one of instruction_sets() from now on."},
    {"machine", describe_machine, METH_NOARGS, "The record of this CPU, as a dict."},
    {"force_path", force_path, METH_O, "One of PATHS, or None for the fastest."},
    {"borrow_team", borrow_team_of, METH_O,
     "A library's OpenMP threads, for calls with `threads`."},
    {"get_threads", get_threads, METH_NOARGS, nullptr},
    fast("set_threads", set_threads,
         "(count[, most, CPUs]): a call that names its threads gets up to `most`"),
    {"count_cpus", count_cpus, METH_NOARGS, "Those that workers may use, or 0 if that is unknown."},
    {"limit_this_thread", limit_this_thread, METH_O, "0 lifts the limit. Returns the last one."},
    fast("rehearse", rehearse, "(function, afresh) -> (seconds, [(job, stretch, seconds), ...])"),
    {"set_main_thread", set_main_thread, METH_O, "Name the thread that handles signals."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "_xplinear_kernel",
                          nullptr,
                          -1,
                          methods,
                          nullptr,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace
}  // namespace xplinear

PyMODINIT_FUNC PyInit__xplinear_kernel() {
  // The thread that forks is the child's main thread.
  xplinear::platform::on_fork(nullptr, [] { xplinear::main_thread = PyThread_get_thread_ident(); });
  PyObject* module = PyModule_Create(&xplinear::definition);
  if (module && !(xplinear::add_tables(module) && xplinear::add_names_of_free(module) &&
                  xplinear::add_constants(module) &&
                  xplinear::add_operation_type(module, xplinear::operation_methods) &&
                  (xplinear::memory_attribute = PyUnicode_InternFromString("memory"))))
    Py_CLEAR(module);
#if defined(Py_GIL_DISABLED)
  // What threads share here is atomic, or belongs to the one call that has the pool.
  if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) != 0) Py_CLEAR(module);
#endif
  return module;
}
