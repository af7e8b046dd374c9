// The Python module. ../__init__.py builds the specs that these functions take.
#include <Python.h>
#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <utility>

#include "arguments.hpp"
#include "cpu.hpp"

namespace xplinear {
namespace {

const Kernels* kernels = nullptr;
std::atomic<int> threads{1};
thread_local int limit_of_this_thread = 0;  // 0 for none
std::atomic<unsigned long> main_thread{0};

// Below this many multiplications, about a microsecond, handing over the GIL is the greater part.
constexpr double kLeastWorkWithoutGil = 1 << 14;

struct Spec {
  Type x, w, b, y;
  Activation activation;
  std::uint8_t is_in_out, batch_ndim, may_pair;
};

template <class Value>
bool parse_bytes(PyObject* bytes, Value& value) {
  char* data;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(bytes, &data, &size) != 0) return false;
  if (size != sizeof value) return Argument::refuse("the spec has the wrong length");
  std::memcpy(&value, data, sizeof value);
  return true;
}

bool has_arguments(Py_ssize_t count, Py_ssize_t least, Py_ssize_t most) {
  return (least <= count && count <= most) || Argument::refuse("the arguments are miscounted");
}

bool fits(bool described) { return described || Argument::refuse("the shapes do not fit"); }

// A fresh result in 4 KiB pages spends longer in page faults than in a short product. NumPy
// asks for huge pages itself.
void ask_for_huge_pages([[maybe_unused]] const View& y) {
#if defined(MADV_HUGEPAGE)
  const Index bytes = product_of(y.shape, 0, y.shape.ndim) * size_of(y.type);
  const Index skipped = -reinterpret_cast<std::intptr_t>(y.data) & 0xffff;
  if (bytes >= 1 << 22) madvise(y.data + skipped, (bytes - skipped) & ~0xffff, MADV_HUGEPAGE);
#endif
}

// Parses arrays, of which the last is the result, and calls `compute` unless that is empty.
template <int Count, class Compute>
PyObject* with_views(PyObject* const* objects, const Type (&types)[Count], Compute compute) {
  Argument arguments[Count];
  bool fine = true;
  for (int i = 0; fine && i < Count; ++i)
    fine = arguments[i].parse(objects[i], types[i], i == Count - 1);
  const View& y = arguments[Count - 1].view;
  if (fine && product_of(y.shape, 0, y.shape.ndim) > 0) {
    if (!arguments[Count - 1].has_buffer()) ask_for_huge_pages(y);
    fine = compute(arguments);
  }
  for (Argument& argument : arguments) argument.release();
  return fine ? Py_NewRef(Py_None) : nullptr;
}

bool has_pending_interrupt(void* context) {
  PyThreadState*& state = *static_cast<PyThreadState**>(context);
  PyEval_RestoreThread(state);
  const bool raised = PyErr_CheckSignals() != 0;
  state = PyEval_SaveThread();
  return raised;
}

template <class Call>
bool run(Status (*kernel)(const Call&, const Control&), const Call& call, double work,
         long limit = 0) {
  Control control{1, nullptr, nullptr};
  Status status;
  if (work < kLeastWorkWithoutGil) {
    status = kernel(call, control);
  } else {
    control.threads = threads;
    for (const long cap : {limit, long{limit_of_this_thread}})
      if (cap > 0 && cap < control.threads) control.threads = static_cast<int>(cap);
    PyThreadState* state = PyEval_SaveThread();
    // Only the main thread handles signals. Another must not touch the GIL while workers use its
    // stack: at interpreter exit it would never come back.
    if (PyThread_get_thread_ident() == main_thread)
      control.should_stop = has_pending_interrupt, control.context = &state;
    status = kernel(call, control);
    PyEval_RestoreThread(state);
  }
  if (status == Status::out_of_memory)
    PyErr_SetString(PyExc_MemoryError, "The kernel could not allocate its few MiB of buffers.");
  return status == Status::done;
}

bool run_product(Product& call, const Spec& spec, PyObject* limit) {
  const long most_threads = limit ? PyLong_AsLong(limit) : 0;
  if (most_threads == -1 && PyErr_Occurred()) return false;
  call.activation = spec.activation;
  call.pairs =
      spec.may_pair && spec.x == Type::bf16 && spec.w == Type::bf16 && cpu_multiplies_bfloat16();
  const double work = (call.n + 16.0) * call.batches * call.rows * call.m;
  return run(kernels->multiply, call, work, most_threads);
}

PyObject* multiply(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Spec spec;
  if (!has_arguments(count, 5, 6) || !parse_bytes(args[0], spec)) return nullptr;
  return with_views(args + 1, {spec.x, spec.w, spec.b, spec.y}, [&](Argument* a) {
    View& w = a[1].view;
    if (const int last = w.shape.ndim - 1; spec.is_in_out && last > 0) {
      std::swap(w.shape.length[last], w.shape.length[last - 1]);
      std::swap(w.stride[last], w.stride[last - 1]);
    }
    Product call;
    call.packed = false, call.scales = nullptr;
    return fits(describe(a[0].view, w, a[2].view, a[3].view, spec.batch_ndim, call)) &&
           run_product(call, spec, count > 5 ? args[5] : nullptr);
  });
}

PyObject* multiply_packed(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Spec spec;
  if (!has_arguments(count, 6, 7) || !parse_bytes(args[0], spec)) return nullptr;
  return with_views(args + 1, {spec.x, spec.w, Type::f32, spec.b, spec.y}, [&](Argument* a) {
    Product call;
    call.packed = true, call.scales = reinterpret_cast<const float*>(a[2].view.data);
    return fits(describe(a[0].view, a[1].view, a[3].view, a[4].view, 0, call)) &&
           run_product(call, spec, count > 6 ? args[6] : nullptr);
  });
}

template <bool Gradient>
PyObject* map(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Spec spec;
  if (!has_arguments(count, 4, 4) || !parse_bytes(args[0], spec)) return nullptr;
  return with_views(args + 1, {spec.x, spec.b, spec.y}, [&](Argument* a) {
    Elementwise call;
    call.activation = spec.activation, call.gradient = Gradient;
    return fits(describe(a[0].view, a[1].view, a[2].view, call)) &&
           run(kernels->map, call, 16.0 * call.rows * call.columns);
  });
}

PyObject* attend(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Type types[6];
  if (!has_arguments(count, 9, 9) || !parse_bytes(args[0], types)) return nullptr;
  Attention call;
  call.scale = PyFloat_AsDouble(args[7]);
  call.diagonal = PyLong_AsLongLong(args[8]);
  if (PyErr_Occurred()) return nullptr;
  return with_views(args + 1, types, [&](Argument* a) {
    return fits(describe(a[0].view, a[1].view, a[2].view, a[3].view, a[4].view, a[5].view, call)) &&
           run(kernels->attend, call,
               (call.keys + 1.0) * call.batches * call.queries * (call.depth + call.value_depth));
  });
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  const char* names[2] = {};
  int count = 0;
  for_each_instruction_set([&](InstructionSet set) { names[count++] = set.name; });
  return Py_BuildValue(count == 0 ? "()" : count == 1 ? "(s)" : "(ss)", names[0], names[1]);
}

PyObject* select(PyObject*, PyObject* name) {
  for_each_instruction_set([&](InstructionSet set) {
    if (PyUnicode_CompareWithASCIIString(name, set.name) == 0) kernels = set.kernels;
  });
  Py_RETURN_NONE;
}

PyObject* multiplies_bfloat16(PyObject*, PyObject*) {
  return PyBool_FromLong(cpu_multiplies_bfloat16());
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

PyMethodDef fast(const char* name, PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t),
                 const char* doc) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL, doc};
}

PyMethodDef methods[] = {
    fast("multiply", multiply, "(spec, X, W, b, Y[, threads]): Y = activation(X W' + b)"),
    fast("multiply_packed", multiply_packed, "(spec, X, panels, scales, b, Y[, threads])"),
    fast("finish", map<false>, "(spec, Z, b, Y): Y = activation(Z + b)"),
    fast("pull_back", map<true>, "(spec, Z, dY, dZ): dZ = dY * activation'(Z)"),
    fast("attend", attend, "(types, Q, K, V, mask, bias, Y, scale, diagonal)"),
    {"instruction_sets", instruction_sets, METH_NOARGS, "Those that this CPU runs, best first."},
    {"select", select, METH_O, "Use one of instruction_sets() from now on."},
    {"cpu_multiplies_bfloat16", multiplies_bfloat16, METH_NOARGS, nullptr},
    {"get_threads", get_threads, METH_NOARGS, nullptr},
    {"set_threads", set_threads, METH_O, nullptr},
    {"limit_this_thread", limit_this_thread, METH_O, "0 lifts the limit. Returns the last one."},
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
  pthread_atfork(nullptr, nullptr, [] { xplinear::main_thread = PyThread_get_thread_ident(); });
  return PyModule_Create(&xplinear::definition);
}
