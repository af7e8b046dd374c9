"""The examples' --backend option, and the two things that the array API leaves to each library."""

import argparse
import importlib
import io
import sys
from typing import Any

import array_api_compat
import numpy as np

Array = Any
Namespace = Any

_NAMESPACES = {
    "numpy": "array_api_compat.numpy",
    "torch": "array_api_compat.torch",
    "cupy": "array_api_compat.cupy",
    "jax": "jax.numpy",
}


def use_utf8() -> None:
    """Formulas and users' text are Unicode, which a Windows pipe's default encoding cannot hold."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def parser_with_backend(description: str | None) -> argparse.ArgumentParser:
    use_utf8()
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--backend", choices=_NAMESPACES, default="numpy", help="array library (default: numpy)"
    )
    return parser


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


def namespace(backend: str) -> Namespace:
    """The backend's array API namespace; exits with the cause if it cannot run here."""
    try:
        xp = importlib.import_module(_NAMESPACES[backend])
        xp.zeros(1)  # CuPy imports without a GPU, and fails only here
    except (ImportError, RuntimeError) as error:
        package = "CuPy for your CUDA version, with a GPU" if backend == "cupy" else backend
        sys.exit(f"--backend {backend} cannot run here: {error}\nIt needs {package}.")
    return xp


def to_numpy(array: Array) -> Array:
    if not array_api_compat.is_jax_array(array):
        array = array_api_compat.to_device(array, "cpu")
    return np.asarray(array)


def assigned(array: Array, index: Any, values: Array) -> Array:
    """`array` after ``array[index] = values``: in place, except on JAX, which is immutable."""
    if type(array) is not np.ndarray and array_api_compat.is_jax_array(array):
        return array.at[index].set(values)
    array[index] = values
    return array
