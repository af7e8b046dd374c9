"""The rules for what a layer is made of."""

from typing import Any

import numpy as np

from ..._core.calls import TURNED, features
from ..._core.library import Library
from ..._core.typing import Array, OwnArray, Shape
from ..._dispatch import backend_of
from ..inputs import shapes
from ..inputs.operands import gather, is_python_number


def checked_arrays(W: Any, b: Any, layout: str) -> tuple[Library, OwnArray, OwnArray]:
    """The library, and W and b as a layer holds them."""
    backend, _, (weight, bias) = gather({"W": W, "b": b})
    library = backend.library
    shape = library.shape(weight)
    if len(shape) != 2:
        mend = "For stacked weights use einlinear." if len(shape) > 2 else "Pass W[None, :]."
        raise ValueError(f"W has shape {shape}, but a layer's must have 2 axes. {mend}")
    if None in shape:
        raise ValueError(shapes.unknown_length("W", shape))
    if bias is not None:
        check_bias(() if is_python_number(bias) else library.shape(bias), shape, layout)
    return library, kept(library, W, weight), kept(library, b, bias)


def kept(library: Library, given: Any, converted: Array) -> OwnArray:
    """A library's own array as it came, even where a call must convert it; else its conversion."""
    if given is None or (backend_of(given) is not None and not hasattr(given, "__jax_array__")):
        return given
    # pandas lends read-only memory, on which ``layer.weight -= g`` would fail.
    read_only = isinstance(converted, np.ndarray) and not converted.flags.writeable
    return library.copy(converted) if read_only else converted


def check_bias(b: Shape, w: Shape, layout: str | None) -> None:
    """`layout` is None where the caller has no choice of one."""
    n, m = features(w, layout or "out_in")
    if b in ((m,), (1, m)):
        return
    if b == (m, 1):
        raise ValueError(shapes.column_bias(b))
    other = layout and b in ((n,), (1, n)) and TURNED[layout]
    raise ValueError(
        f"b has shape {b}, but a layer with W of shape {w} needs {(m,)} or {(1, m)}."
        + (f' If W is stored transposed, pass layout="{other}".' if other else "")
    )
