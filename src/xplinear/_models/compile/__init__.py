"""The backend of ``torch.compile(model, backend="xplinear")``, which Dynamo finds by entry point.

Dynamo's graph is simplified (`simplify`), known nodes become steps (`lowering`), consecutive steps
become runs (`partition`), and each run is fused (`fusion`) into one call of the kernel (`program`).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from ... import _kernel
from ..._core.settings import PORTABLE
from .nodes import changes_layouts
from .partition import replace_runs


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Rewrite the graph so that its runs of known operations are calls of the CPU kernel."""
    given = dict(options or {})
    skip_padding = given.pop("skip_padding", False)
    if given or mode is not None or not isinstance(skip_padding, bool):
        raise ValueError(
            f'The "xplinear" backend got options={options!r} and mode={mode!r}. It has no modes, '
            'and its one option is {"skip_padding": True}.'
        )
    if _kernel.ISA is not None and not PORTABLE and not changes_layouts(module.graph):
        # What follows a break in the graph may mix positions.
        is_broken = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)
        replace_runs(module.graph, skip_padding and not is_broken)
        module.recompile()
    forward: Callable[..., Any] = module.forward
    return forward
