"""``python -m xplinear``: what is installed, and whether it computes correctly."""

import argparse
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import __version__, _kernel, explain, linear

_Converters = tuple[Callable[[Any], Any], Callable[[Any], Any]]


def _torch_cuda(torch: Any) -> _Converters | None:
    if not torch.cuda.is_available():
        return None
    return (lambda a: torch.asarray(a, device="cuda")), (lambda a: a.cpu().numpy())


def _cupy(cupy: Any) -> _Converters | None:
    return (cupy.asarray, cupy.asnumpy) if cupy.cuda.is_available() else None


# For each backend: its module, and its conversions from and to NumPy (None without a device).
_BACKENDS: dict[str, tuple[str, Callable[[Any], _Converters | None]]] = {
    "numpy": ("numpy", lambda xp: (xp.asarray, np.asarray)),
    "torch": ("torch", lambda xp: (xp.asarray, lambda a: a.numpy())),
    "torch-cuda": ("torch", _torch_cuda),
    "cupy": ("cupy", _cupy),
    "jax": ("jax.numpy", lambda xp: (xp.asarray, np.asarray)),
    "dask": ("dask.array", lambda xp: (xp.from_array, np.asarray)),
    "mlx": ("mlx.core", lambda xp: (xp.array, np.asarray)),
    "strict": ("array_api_strict", lambda xp: (xp.asarray, np.from_dlpack)),
}


def _self_check(send: Callable[[Any], Any], fetch: Callable[[Any], Any]) -> str:
    """The route that a small product took; raises if its result is wrong."""
    rng = np.random.default_rng(0)
    # Small integers are exact in every float format that a device may multiply in.
    X, W, b = (rng.integers(-4, 5, s).astype(np.float32) for s in ((5, 300), (270, 300), (270,)))
    operands = send(X), send(W), send(b)
    if not np.array_equal(fetch(linear(*operands, activation="relu")), np.maximum(X @ W.T + b, 0)):
        raise ArithmeticError("the result differs from NumPy's")
    return explain(*operands, activation="relu").route


def _report(module: str, converters: Callable[[Any], _Converters | None]) -> tuple[str, bool]:
    library = module.partition(".")[0]
    if importlib.util.find_spec(library) is None:
        return "not installed", True
    try:
        found = converters(importlib.import_module(module))
        # MLX keeps its version in the module, and the others in their package.
        version = (
            getattr(sys.modules[library], "__version__", None) or sys.modules[module].__version__
        )
        if found is None:
            return f"{version}, no GPU", True
        return f"{version}, self-check ok (route {_self_check(*found)})", True
    except Exception as error:  # one broken library must not hide the others
        return f"self-check FAILED: {type(error).__name__}: {error}", False


def main() -> int:
    argparse.ArgumentParser(prog="python -m xplinear", description=__doc__).parse_args()
    print(f"xplinear {__version__}")
    if _kernel.ISA is None:
        print(f"kernel: absent, because {_kernel.ABSENCE}")
    else:
        print(f"kernel: {_kernel.ISA}, threads: {_kernel.native.get_threads()}")
        print(f"cpu: {_kernel.MACHINE}")
    passed = not _kernel.IS_BROKEN
    for name, (module, converters) in _BACKENDS.items():
        line, fine = _report(module, converters)
        print(f"{name}: {line}", flush=True)
        passed &= fine
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
