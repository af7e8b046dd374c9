"""The rules of `FrozenLinear.rows`."""

import math
from functools import partial
from typing import Any

from ..._core import dtypes
from ..._core.calls import RowsCall
from ..._core.indexed import check_index
from ..._core.library import Library
from ..._core.typing import Array
from ..._dispatch import route
from .. import cache
from ..inputs.indices import check_on_host, gather_with_index
from .plan import FrozenState, thawed_dtype


def rows_of(layer: FrozenState, indices: Any) -> Array:
    held, key = layer.weights.arrangement, ("rows", layer.key)
    plan, (m, n) = cache.find(key, indices, layer.like, None), held.shape
    is_checked = plan is None and check_on_host("indices", indices, m)
    if plan is None:
        operands = gather_with_index({"W": layer.like}, "indices", indices)
        call = RowsCall(held, thawed_dtype(held, layer.like))
        plan = cache.Plan(operands.backend, call, route(operands.backend, call))
        cache.keep(plan, key, (indices, layer.like, None), (layer.like, indices), operands)
        indices = operands.arrays[1]
    library: Library = plan.backend.library
    dtype, run = plan.call.dtype, plan.route.run
    shape, device = library.shape(indices), library.device(indices)
    check = partial(check_index, count=m, argument="indices")
    flat = library.reshape(indices, (None if None in shape else math.prod(shape),))
    flat = library.astype(flat, library.supported_dtype("int64", device))
    with library.computing(device):
        if not is_checked and library.can_read(flat):
            check(library, flat)
        elif not is_checked and dtype in dtypes.INTEGERS:  # which have no NaN
            flat = library.checked(flat, m, check)
        elif not is_checked and library.is_dense_in_memory:  # else each block is checked later
            is_inside = (flat >= 0) & (flat < m)
            found = run(layer.weights, library.xp.where(is_inside, flat, 0))
            found = library.xp.where(is_inside[:, None], found, math.nan)
            return library.reshape(found, (*shape, n))
    return library.reshape(run(layer.weights, flat), (*shape, n))
