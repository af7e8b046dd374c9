"""The route that joins a bare call of the kernel and its operator."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ...._core.routes import Route
from ...._core.typing import OwnArray as Array
from .. import states


def joined(
    bare: Route | None,
    operator: Callable[..., Any],
    served: Collection[str],
    tensors: Callable[..., Sequence[Array]] = lambda *operands: operands,
    why_slower: Callable[..., str | None] | None = None,
) -> Route:
    """`operator` takes the `served` states, and every call if there is no `bare` route.

    It, `tensors` and `why_slower` take the operands of a route.
    """

    def guard(*operands: Any) -> str | None:
        slower = None if why_slower is None else why_slower(*operands)
        return slower or states.guard(served, *tensors(*operands))

    if states.is_compiling():
        return Route("kernel", operator, "the kernel runs as a torch operator", guard)

    def run(*operands: Any) -> Any:
        if states.has_function_modes():  # harmless ones, which are slow to pass each call on
            with torch._C.DisableTorchFunction():
                return run(*operands)
        if bare is None or states.needs_dispatcher() or states.is_casting():
            return operator(*operands)
        return (operator if states.needs_gradient(*tensors(*operands)) else bare.run)(*operands)

    route = bare or Route("kernel", run)
    shortcut = route.shortcut
    if shortcut is not None and shortcut.run is not None:
        shortcut = shortcut._replace(run=run)
    return route._replace(run=run, guard=guard, shortcut=shortcut)
