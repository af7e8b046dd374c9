"""The rules of an operand that chooses experts or rows."""

from typing import Any

from ..._core import dtypes
from ..._core.indexed import check_index
from ..._dispatch import NUMPY, backend_of, is_dynamo_tracing
from .operands import Operands, gather


def gather_with_index(named: dict[str, Any], argument: str, index: Any) -> Operands:
    """The index is the last array."""
    backend, device, arrays = operands = gather({**named, argument: index})
    library, dtype = backend.library, backend.library.dtype_name(arrays[-1])
    if backend_of(index) is None and 0 in library.shape(arrays[-1]):  # an empty list has no dtype
        arrays[-1] = library.astype(arrays[-1], library.supported_dtype("int64", device))
    elif dtype == "bool" or dtype not in dtypes.INTEGERS:
        raise TypeError(
            f"{argument} has dtype {dtype}, but must hold integers. Cast it. For a mask, pass the "
            "positions of its true entries; for a router's scores, those of the largest."
        )
    return operands


def check_on_host(argument: str, index: Any, count: int) -> bool:
    """Whether it came from the host. It is then checked there, so that no device is waited for."""
    is_on_host = backend_of(index) in (None, NUMPY) and not is_dynamo_tracing()
    if is_on_host:
        (host,) = gather_with_index({}, argument, index).arrays
        check_index(NUMPY.library, host, count, argument)
    return is_on_host
