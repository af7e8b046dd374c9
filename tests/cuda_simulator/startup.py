"""Starting the simulator when CuPy is imported, in this process and in those that it starts."""

import ctypes
import importlib.machinery
import importlib.metadata
import os
import sys
from pathlib import Path

from .compiler import CACHE_VARIABLE, cache_folder, shared_library

_HERE = Path(__file__).parent


def start(cache):
    """Simulate CuPy's devices from now on. Compiled kernels are kept in the folder `cache`."""
    _require_pinned_packages()
    os.environ[CACHE_VARIABLE] = str(Path(cache).resolve())
    site = str(_HERE / "subprocess_site")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
    sys.path.insert(0, site)  # some tests make their child's PYTHONPATH from this
    wait_for_cupy()


def wait_for_cupy():
    # Not at once: a test may check that its process has loaded no array library.
    if "cupy" in sys.modules:
        raise RuntimeError("the simulator must start before CuPy is imported")
    if _CuPyFinder not in sys.meta_path:
        sys.meta_path.insert(0, _CuPyFinder)


def _require_pinned_packages():
    requirements = _HERE / "requirements.txt"
    for line in requirements.read_text("utf-8").splitlines():
        name, is_pin, wanted = line.partition("==")
        found = is_pin and next(importlib.metadata.distributions(name=name), None)
        if is_pin and (found is None or found.version != wanted):
            raise RuntimeError(f"it needs {line}: pip install --no-deps -r {requirements}")


class _CuPyFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "cupy" else None
        if spec is not None:
            spec.loader = _CuPyLoader(name, spec.origin)
        return spec


class _CuPyLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        _replace_cuda()
        super().exec_module(module)
        from . import nvrtc, thrust

        nvrtc.adjust(module.cuda.compiler)
        thrust.adjust(module)
        # Without a pool each array is an allocation: counted, of its exact size, and poisoned anew.
        module.cuda.set_allocator(None)


def _replace_cuda():
    os.environ.update(
        CUPY_ACCELERATORS="",  # CUB's kernels come compiled, and launch past the hooks
        CUPY_CACHE_DIR=str(cache_folder("ptx")),
        CUDA_CACHE_DISABLE="1",  # NVRTC's own, in the home directory
    )
    # CuPy loads these by name, though every call into them is replaced.
    for name in ("libcublas.so.12", "libcublasLt.so.12"):
        ctypes.CDLL(shared_library("", f"-Wl,-soname,{name}"))
    from . import cublas, driver, runtime  # noqa: F401 (importing them sets the hooks)
