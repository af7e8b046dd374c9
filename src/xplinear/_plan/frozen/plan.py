"""Making frozen weights, and the plan of a call on them."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..._core import dtypes
from ..._core.calls import ArrangeCall, EncodeCall, FrozenCall, RowsCall
from ..._core.settings import PORTABLE
from ..._core.typing import Array, OptionalArray
from ..._core.weights import Arrangement, Format, Parts, PerInput, Weights, joined, row_blocks
from ..._dispatch import decoded, route
from ..._standard.activations import Activation
from ..._standard.formats import FORMATS
from .. import cache
from ..inputs.labels import LayerLabels, check_inputs
from ..inputs.operands import Operands, gather, is_python_number
from ..inputs.options import checked_flag
from ..linear.layer import check_bias
from ..linear.plan import Plan, describe
from .balancing import balancing

# The unpickler holds every array until it ends, so a copy of a large one must wait.
_MOST_BYTES_TO_COPY = 2 << 20

FROZEN = cache.FastPath(3, "frozen_rows")


class FrozenState:
    """What a frozen layer is made of."""

    def __init__(
        self,
        weights: Weights,
        like: Array,
        bias: OptionalArray,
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
        storage = held.format.parameters, held.quantize_inputs, held.is_packed, held.per_input
        named = labels and hashlib.sha256(repr(labels).encode()).hexdigest()
        self.key = sys.intern(f"{alike} {storage} {b_dtype} {activation} {named}")
        self.dtype = library.dtype_name(like)
        is_readable = held.is_packed and not held.is_reordered
        is_usual = is_readable and self.dtype in dtypes.REALS and b_dtype in (None, self.dtype)
        self.compiled = held.backend.compiled_layer if is_usual and not PORTABLE else None


def format_of(storage: Any) -> Format:
    if not (storage is None or isinstance(storage, str)) or storage not in FORMATS:
        valid = ", ".join("None" if name is None else f'"{name}"' for name in FORMATS)
        raise ValueError(f"storage is {storage!r}. Valid values: {valid}.")
    return FORMATS[storage]


def arrangement_of(
    like: Array, record: Format, shape: tuple[int, int], quantize_inputs: Any = False
) -> Arrangement:
    """How weights of the library, device and dtype of `like` are held, before any packing."""
    backend, device, _ = gather({"W": like})
    dtype = backend.library.dtype_name(like)
    if record.name is not None and dtype not in dtypes.REALS:
        raise TypeError(
            f'storage="{record.name}" needs real floating weights, but W has dtype {dtype}. Freeze '
            "with storage=None, or cast W to float32 first."
        )
    check_quantize_inputs(quantize_inputs, record)
    parts = record.parts(backend.library, device, dtype, shape[1])
    kept = parts["values"].dtype
    decoded_dtype = kept if record.name is None or kept in dtypes.REALS else "float32"
    held = Arrangement(backend, device, record, shape, tuple(parts.items()), decoded_dtype)
    return held._replace(quantize_inputs=bool(quantize_inputs))


def check_quantize_inputs(value: Any, record: Format) -> None:
    # GGUF's floating types allow it, so that one call serves every tensor of a file.
    if checked_flag("quantize_inputs", value) and record.name in (None, *dtypes.HALVES):
        raise ValueError(
            f"quantize_inputs=True needs quantized weights, but storage is {record.name!r}. Leave "
            'it out, or freeze with storage="int8", "int8_rotated" or "int4".'
        )


def frozen_weights(
    operands: Operands, like: Array, record: Format, quantize_inputs: Any
) -> Weights:
    """A copy of W, the first of `operands`, in this format."""
    library, W = operands.backend.library, operands.arrays[0]
    arrangement = arrangement_of(like, record, library.shape(W), quantize_inputs)
    try:
        W = library.detached(W if record.name is None else library.dequantized(W))
        per_input, stored = balancing(library, W, arrangement)
        encoder = route(arrangement.backend, EncodeCall(arrangement, W))
        # The kernel's encoders make no temporaries, and need larger blocks to fill many threads.
        is_lean = encoder.name == "kernel" and not per_input
        blocks = row_blocks(library, W, arrangement.shape, times=4 if is_lean else 1)
        parts = (encoder.run(stored(library.rows(W, rows))) for rows in blocks)
        return _held(ArrangeCall(arrangement, W, per_input), parts)
    except NotImplementedError as error:
        raise TypeError(
            f"W is a {type(W).__name__}, which lacks an operation that freezing needs. Freeze a "
            "layer over a plain array of its values."
        ) from error


def arranged(
    arrangement: Arrangement,
    operands: Operands,
    convert: Callable[..., Parts],
    sources: Sequence[Array],
    most: int | None = None,
    *,
    per_input: PerInput | None = None,
) -> Weights:
    """A layer's own weights, converted from the rows of `sources`, `most` weights at a time."""
    library = operands.backend.library  # not the arrangement's, where a source is sparse
    encode = route(arrangement.backend, EncodeCall(arrangement, sources[0], convert)).run
    blocks = (
        encode(*(library.rows(source, rows) for source in sources))
        for rows in row_blocks(library, sources[0], arrangement.shape, most)
    )
    return _held(ArrangeCall(arrangement, sources[0], per_input or {}), blocks)


def _held(call: ArrangeCall, blocks: Iterable[Parts]) -> Weights:
    arrangement = call.weights._replace(per_input=tuple(call.per_input))
    weights: Weights = route(arrangement.backend, call._replace(weights=arrangement)).run(blocks)
    return weights


def checked_bias(argument: str, like: Array, b: Any, shape: tuple[int, int]) -> OptionalArray:
    """A layer's own (m,) copy of b, for weights that came as `argument`."""
    if b is None:
        return None
    backend, _, (_, bias) = gather({argument: like, "b": b})
    library = backend.library
    check_bias(() if is_python_number(bias) else library.shape(bias), shape, None)
    return library.copy(library.reshape(library.detached(bias), shape[:1]))


def loaded_weights(arrangement: Arrangement, parts: Parts, per_input: PerInput) -> Weights:
    """The weights of checked `parts` that were just read from a pickle."""
    may_keep = arrangement.nbytes > _MOST_BYTES_TO_COPY
    return _held(ArrangeCall(arrangement, parts["values"], per_input, may_keep), [parts])


def thawed_dtype(arrangement: Arrangement, like: Array) -> str:
    """The original dtype, or float32 where that cannot hold the decoded weights."""
    dtype = arrangement.backend.library.dtype_name(like)
    is_too_narrow = dtype in dtypes.HALVES and arrangement.format.name not in (None, dtype)
    return "float32" if is_too_narrow else dtype


def thawed(weights: Weights, like: Array) -> Array:
    """A new (m, n) array of the values that `weights` stand for, in a dtype that holds them."""
    arrangement = weights.arrangement
    library, dtype = arrangement.backend.library, thawed_dtype(arrangement, like)
    if arrangement.is_packed:  # as the kernel decodes them, which may save a rounding
        every = library.arange(arrangement.shape[0], arrangement.device)
        return route(arrangement.backend, RowsCall(arrangement, dtype)).run(weights, every)
    blocks = (
        {"W": library.astype(decoded(weights, rows), dtype)}
        for rows in row_blocks(library, like, arrangement.shape)
    )
    return joined(library, blocks, arrangement.shape[0])["W"]


def plan_frozen(X: Any, layer: FrozenState, b: OptionalArray) -> tuple[Plan, Array]:
    """The plan for a call with this (m,) bias, and X in the form that its route takes."""
    signed = X, layer.like, b
    plan: Plan | None = cache.find(layer.key, *signed)
    if plan is not None:
        return plan, X
    arrangement = layer.weights.arrangement
    operands = gather({"X": X, "W": layer.like, "b": b})
    call = describe(operands, layer.activation, "out_in", arrangement.shape)
    call = call._replace(w_dtype=arrangement.decoded_dtype)
    check_inputs(X, layer.labels)
    found = route(operands.backend, FrozenCall(call, arrangement))
    plan = cache.Plan(operands.backend, call, found)
    if cache.keep(plan, layer.key, signed, signed, operands):
        FROZEN.keep(plan.route, X, layer.weights, b, layer.key, rows=call.rows)
    return plan, operands.arrays[0]
