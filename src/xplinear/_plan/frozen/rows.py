"""The rules of `FrozenLinear.rows`."""

import math
from functools import partial
from typing import Any

from ..._core import dtypes
from ..._core.calls import RowsCall
from ..._core.library import Library
from ..._core.typing import Array, OwnArray
from ..._dispatch import NUMPY, backend_of, route
from ..inputs.operands import gather
from .plan import FrozenState, thawed_dtype


def rows_of(layer: FrozenState, indices: Any) -> Array:
    held = layer.weights.arrangement
    (m, n), is_checked = held.shape, backend_of(indices) in (None, NUMPY)
    if is_checked:  # on the host, so that no device is waited for
        indices = _checked_on_host(indices, m, layer.like)
    backend, device, (indices, _) = gather({"indices": indices, "W": layer.like})
    library, shape = backend.library, backend.library.shape(indices)
    _check_dtype(library, indices)
    flat = library.reshape(indices, (None if None in shape else math.prod(shape),))
    flat = library.astype(flat, library.supported_dtype("int64", device))
    dtype = thawed_dtype(held, layer.like)
    run = route(backend, RowsCall(held, dtype)).run
    with library.computing(device):
        if not is_checked and library.can_read(flat):
            check_range(library, flat, m)
        elif not is_checked and dtype in dtypes.INTEGERS:  # which have no NaN
            flat = library.checked(flat, m, partial(check_range, m=m))
        elif not is_checked and library.is_dense_in_memory:  # else each block is checked later
            is_inside = (flat >= 0) & (flat < m)
            found = run(layer.weights, library.xp.where(is_inside, flat, 0))
            found = library.xp.where(is_inside[:, None], found, math.nan)
            return library.reshape(found, (*shape, n))
    return library.reshape(run(layer.weights, flat), (*shape, n))


def check_range(library: Library, indices: Array, m: int) -> None:
    xp = library.xp
    if bool(xp.any((indices < 0) | (indices >= m))):
        least = int(xp.min(indices))
        raise IndexError(
            f"indices holds {least if least < 0 else int(xp.max(indices))}, which is out of range "
            f"for a layer of {m} rows: each must be at least 0 and less than {m}."
        )


def _checked_on_host(indices: Any, m: int, like: Array) -> OwnArray:
    """A NumPy array stays one, and any other array-like joins the library of `like`."""
    backend, _, (host,) = gather({"indices": indices})
    is_array = backend_of(indices) is not None
    if host.size == 0 and not is_array:
        host = host.astype("int64")  # an empty list has no dtype of its own
    _check_dtype(backend.library, host)
    check_range(backend.library, host, m)
    if is_array:
        return host
    owner, device, _ = gather({"W": like})
    return owner.library.from_numpy(host, owner.library.supported_dtype("int64", device), device)


def _check_dtype(library: Library, indices: Array) -> None:
    dtype = library.dtype_name(indices)
    if dtype == "bool" or dtype not in dtypes.INTEGERS:
        mend = "Pass the positions of a mask's true entries." if dtype == "bool" else "Cast it."
        raise TypeError(f"indices has dtype {dtype}, but must hold integers. {mend}")
