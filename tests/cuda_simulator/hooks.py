"""Putting functions of ours in the place of CUDA's.

CuPy reaches CUDA through Cython modules of cuda-bindings and nvmath. Each exports its C functions
in a dict, `__pyx_capi__`, from which CuPy takes their addresses when it is imported.
"""

import ctypes
import inspect
import itertools
import sys
import traceback
from ctypes import c_int, c_void_p, py_object

from .errors import NotSimulatedError

_SUCCESS, _FAILURE = 0, 1  # in the runtime, the driver and cuBLAS alike

_capsule_name = ctypes.PYFUNCTYPE(c_void_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_void_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)

# CuPy asks for the text of an error after a call fails, and gets the last failure's.
error_name = ctypes.create_string_buffer(b"simulated CUDA")
last_error = ctypes.create_string_buffer(4096)
_handles = itertools.count(4096)  # CUDA gives the lowest numbers meanings of their own


def new_handle():
    return next(_handles)


class Api:
    """One of the Cython modules. Any function that is not replaced fails, and says its name."""

    def __init__(self, module):
        self._exports = module.__pyx_capi__
        self._originals = dict(self._exports)  # they own the names that new capsules borrow
        self._callbacks = []
        ctypes.pythonapi.Py_IncRef(py_object(self))  # CuPy holds the addresses for ever
        for name in self._originals:
            self._set_callback(name, _missing(name), [])

    def set_native(self, names, function):
        """Use a C function for each of these names."""
        self._callbacks.append(function)
        for name in names.split():
            signature = _capsule_name(self._originals[name])
            self._exports[name] = _new_capsule(ctypes.cast(function, c_void_p), signature, None)

    def implements(self, names):
        """Decorates a function whose annotations are ctypes, and that raises to fail.

        It may leave out trailing parameters, as C's calling conventions allow.
        """

        def decorate(function):
            types = list(inspect.get_annotations(function).values())
            self._set_callback(names, function, types)
            return function

        return decorate

    def _set_callback(self, names, function, types):
        def callback(*arguments):
            try:
                function(*arguments)
            except BaseException as error:  # nothing can be raised through C
                traceback.print_exc(file=sys.stderr)
                last_error.value = str(error).encode()[: len(last_error) - 1]
                return _FAILURE
            return _SUCCESS

        self.set_native(names, ctypes.CFUNCTYPE(c_int, *types)(callback))


def _missing(name):
    def fail():
        raise NotSimulatedError(f"{name} is not simulated")

    return fail
