"""Making frozen weights, and the plan of a call on them."""

import sys
from typing import Any

from .._core import dtypes
from .._core.calls import ArrangeCall, EncodeCall, FrozenCall
from .._core.typing import Array
from .._core.weights import Arrangement, Format, Parts, Weights, joined, row_blocks
from .._dispatch import decoded, route
from .._standard.activations import Activation
from .._standard.formats import FORMATS
from . import cache
from .labels import LayerLabels, check_inputs
from .linear import Plan, describe
from .operands import Operands, gather

# The unpickler holds every array until it ends, so a copy of a large one must wait.
_MOST_BYTES_TO_COPY = 2 << 20


class FrozenState:
    """What a frozen layer is made of."""

    def __init__(
        self,
        weights: Weights,
        like: Array,
        bias: Array,
        activation: Activation | None,
        labels: LayerLabels | None,
    ) -> None:
        self.weights, self.bias, self.activation, self.labels = weights, bias, activation, labels
        self.like = like  # one element with the library, device and dtype of the original weights
        held = weights.arrangement
        library = held.backend.library
        alike = library.name, held.device, library.dtype_name(like), held.format.name, held.shape
        b_dtype = None if bias is None else library.dtype_name(bias)
        # Layers that are alike share their plans. A string, because it keeps its hash.
        self.key = sys.intern(f"{alike} {held.is_packed} {b_dtype} {activation}")


def format_of(storage: Any) -> Format:
    if not (storage is None or isinstance(storage, str)) or storage not in FORMATS:
        valid = ", ".join("None" if name is None else f'"{name}"' for name in FORMATS)
        raise ValueError(f"storage is {storage!r}. Valid values: {valid}.")
    return FORMATS[storage]


def arrangement_of(like: Array, record: Format, shape: tuple[int, int]) -> Arrangement:
    """How weights of the library, device and dtype of `like` are held, before any packing."""
    backend, device, _ = gather({"W": like})
    dtype = backend.library.dtype_name(like)
    if record.name is not None and dtype not in dtypes.REALS:
        raise TypeError(
            f'storage="{record.name}" needs real floating weights, but W has dtype {dtype}. Freeze '
            "with storage=None, or cast W to float32 first."
        )
    parts = record.parts(backend.library, device, dtype, shape[1])
    kept = parts["values"].dtype
    decoded_dtype = kept if record.name is None or kept in dtypes.REALS else "float32"
    return Arrangement(backend, device, record, shape, tuple(parts.items()), decoded_dtype)


def frozen_weights(operands: Operands, like: Array, record: Format) -> Weights:
    """A copy of W, the first of `operands`, in this format. Only a block is converted at a time."""
    library = operands.backend.library
    W = library.detached(operands.arrays[0])
    arrangement = arrangement_of(like, record, library.shape(W))
    encode = route(arrangement.backend, EncodeCall(arrangement, W)).run
    blocks = (encode(library.rows(W, rows)) for rows in row_blocks(library, W, arrangement.shape))
    weights: Weights = route(arrangement.backend, ArrangeCall(arrangement, W)).run(blocks)
    return weights


def loaded_weights(arrangement: Arrangement, parts: Parts) -> Weights:
    """The weights of checked `parts` that were just read from a pickle."""
    may_keep = arrangement.nbytes > _MOST_BYTES_TO_COPY
    call = ArrangeCall(arrangement, parts["values"], may_keep)
    weights: Weights = route(arrangement.backend, call).run([parts])
    return weights


def thawed(weights: Weights, like: Array) -> Array:
    """A new (m, n) array of the values that `weights` stand for, in a dtype that holds them."""
    arrangement = weights.arrangement
    library = arrangement.backend.library
    dtype = library.dtype_name(like)
    if dtype in dtypes.HALVES and arrangement.format.name not in (None, dtype):
        dtype = "float32"
    blocks = (
        {"W": library.astype(decoded(weights, rows), dtype)}
        for rows in row_blocks(library, like, arrangement.shape)
    )
    return joined(library, blocks, arrangement.shape[0])["W"]


def plan_frozen(X: Any, layer: FrozenState) -> tuple[Plan, Array]:
    """The plan for a call, and X in the form that its route takes."""
    signed = X, layer.like, None
    plan: Plan | None = cache.find(layer.key, *signed)
    if plan is not None:
        return plan, X
    arrangement = layer.weights.arrangement
    operands = gather({"X": X, "W": layer.like, "b": layer.bias})
    call = describe(operands, layer.activation, "out_in", arrangement.shape)
    call = call._replace(w_dtype=arrangement.decoded_dtype)
    check_inputs(X, layer.labels)
    plan = Plan(operands.backend, call, route(operands.backend, FrozenCall(call, arrangement)))
    if cache.keep(plan, layer.key, signed, (X, layer.like, layer.bias), operands):
        cache.keep_shortcut(plan.route, (layer.key, None), X)
    return plan, operands.arrays[0]
