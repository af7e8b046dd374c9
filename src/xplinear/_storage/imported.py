"""The rules for weights that were quantized elsewhere: GGUF's blocks, and levels with scales."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._core import dtypes
from .._core.library import Library
from .._core.typing import Array
from .._core.weights import Format, Parts, PerInput, row_blocks
from .._plan.frozen.plan import FrozenState, arranged, arrangement_of, checked_bias
from .._plan.inputs import labels
from .._plan.inputs.operands import gather
from .._plan.inputs.options import check_activation
from .._plan.inputs.shapes import unknown_length
from .._standard.formats import GGUF_FORMATS
from .._standard.formats.affine import STORED_RANGES, affine, stored_levels
from .._standard.formats.gguf import BLOCKS
from .._standard.formats.gguf_floats import held_values
from . import gguf_scales, groups

# Blocks need no conversion, so they are handed on in long runs: at most 9 MB.
_WEIGHTS_OF_RAW_BLOCKS = 1 << 23


def from_gguf(data: Any, kind: Any, b: Any, activation: Any, quantize_inputs: Any) -> FrozenState:
    check_activation(activation)
    record = _gguf_format(kind)
    given, operands = data, gather({"data": data, "b": b})
    library, data = operands.backend.library, operands.arrays[0]
    shape = _matrix_shape(library, "data", data)[0], _gguf_inputs(library, data, record)
    like = library.zeros((1, 1), "float32", operands.device)
    bias = checked_bias("data", like, b, shape)
    arrangement = arrangement_of(like, record, shape, quantize_inputs)
    if record.name in BLOCKS:
        convert = partial(_checked_blocks, str(record.name))
        weights = arranged(arrangement, operands, convert, [data], _WEIGHTS_OF_RAW_BLOCKS)
    else:
        dtype, holder = str(record.kernel_name), dict(arrangement.parts)["values"].dtype
        convert = partial(_floating_parts, str(record.name), dtype, holder)
        weights = arranged(arrangement, operands, convert, [data])
    W = None if library.dtype_name(data) == "uint8" else given  # whose columns are no inputs
    return FrozenState(weights, like, bias, activation, labels.of_layer(W, b, "out_in"))


def from_quantized(
    levels: Any,
    scales: Any,
    offsets: Any,
    b: Any,
    activation: Any,
    quantize_inputs: Any,
    group_size: Any,
    per_input: PerInput | None = None,
) -> FrozenState:
    check_activation(activation)
    given_levels = levels
    given = {"scales": scales} if offsets is None else {"scales": scales, "offsets": offsets}
    operands = gather({"levels": levels, **given, "b": b})
    library, (levels, *arrays, _) = operands.backend.library, operands.arrays
    m, n = shape = _matrix_shape(library, "levels", levels)
    group_size = groups.checked_size(group_size, n)
    if library.dtype_name(levels) not in dtypes.INTEGERS:
        raise TypeError(
            f"levels has dtype {library.dtype_name(levels)}, but must hold integers. Cast whole "
            "numbers to int8 or uint8, or quantize floating weights with Linear(W).freeze()."
        )
    like = library.zeros((1, 1), "float32", operands.device)
    bias = checked_bias("levels", like, b, shape)
    layer_labels = labels.of_layer(given_levels, b, "out_in")
    with library.computing(operands.device):
        factors = {
            argument: _factors(library, argument, array, shape)
            for argument, array in zip(given, arrays, strict=True)
        }
        size = groups.size_of(library, factors, n, group_size)
        name, zero = _storage_of(library, levels)
    labels.check(
        labels.Term("levels", given_levels, [labels.OUTPUT, labels.FEATURE]),
        labels.Term("b", b, [labels.OUTPUT]),
        *(
            labels.Term(argument, given[argument], [labels.OUTPUT, "group"][: array.ndim])
            for argument, array in zip(given, arrays, strict=True)
        ),
    )
    record = affine(name, size, zero, int(offsets is not None))
    convert = partial(_affine_parts, record)
    arrangement = arrangement_of(like, record, (m, n), quantize_inputs)
    sources = [levels, *factors.values()]
    weights = arranged(arrangement, operands, convert, sources, per_input=per_input)
    return FrozenState(weights, like, bias, activation, layer_labels)


def _checked_blocks(kind: str, library: Library, rows: Array) -> Parts:
    gguf_scales.check_finite(library, "data", kind, rows)
    gguf_scales.check_byte_order(library, kind, rows)
    return {"values": rows}


def _floating_parts(kind: str, dtype: str, holder: str, library: Library, rows: Array) -> Parts:
    gguf_scales.check_byte_order(library, kind, rows)
    return {"values": held_values(library, rows, dtype, holder)}


def _affine_parts(record: Format, library: Library, levels: Array, *factors: Array) -> Parts:
    columns = record.parts(library, None, "float32", library.shape(levels)[1])["scales"].columns
    spread = (_spread(library, array, columns) for array in factors)
    values = stored_levels(library, record, levels)
    return {"values": values, **dict(zip(("scales", "offsets"), spread, strict=False))}


def _gguf_format(kind: Any) -> Format:
    if not isinstance(kind, str):
        raise TypeError(
            f'kind is {kind!r}, but must be the name of a GGUF type, such as "Q4_K". Pass '
            "tensor.tensor_type.name."
        )
    if kind.lower() not in GGUF_FORMATS:
        raise ValueError(
            f"kind is {kind!r}. Valid values: {', '.join(GGUF_FORMATS).upper()}. Expand another "
            "type with gguf.dequantize, and freeze a Linear of the result."
        )
    return GGUF_FORMATS[kind.lower()]


def _matrix_shape(library: Library, argument: str, array: Array) -> tuple[int, int]:
    shape = library.shape(array)
    if len(shape) != 2:
        mend = " Make a layer of each matrix in the stack." if len(shape) > 2 else ""
        raise ValueError(
            f"{argument} has shape {shape}, but must have 2 axes, with a row for each output.{mend}"
        )
    if None in shape:
        raise ValueError(unknown_length(argument, shape))
    return shape[0], shape[1]


def _gguf_inputs(library: Library, data: Array, record: Format) -> int:
    """The n that the rows of `data` hold."""
    kind, dtype, columns = str(record.name), library.dtype_name(data), library.shape(data)[1]
    if kind in BLOCKS:
        (weights, nbytes, *_), valid = BLOCKS[kind], ["uint8"]
    else:
        own = str(record.kernel_name)
        weights, nbytes, valid = 1, library.itemsize(own), [own, "uint8"]
    if dtype not in valid:
        raise TypeError(
            f"data has dtype {dtype}, but {kind.upper()} data is {' or '.join(valid)}. Pass "
            "tensor.data as gguf.GGUFReader gives it, with tensor.tensor_type.name."
        )
    if dtype != "uint8":
        return int(columns)
    if columns % nbytes:
        raise ValueError(
            f"data has {columns} bytes a row, which cuts a block: one of {kind.upper()} takes "
            f"{nbytes} bytes. Check kind, and pass whole rows of the tensor."
        )
    return int(columns // nbytes * weights)


def _factors(library: Library, argument: str, array: Array, shape: tuple[int, int]) -> Array:
    """Scales or offsets as float32 (m, groups); may be a view."""
    m, own, xp = shape[0], library.shape(array), library.xp
    if library.dtype_name(array) in dtypes.COMPLEXES:
        raise TypeError(f"{argument} has dtype {library.dtype_name(array)}, but must be real.")
    if None in own:
        raise ValueError(unknown_length(argument, own))
    is_scalar = own in ((), (1,), (1, 1))
    if not (is_scalar or (own[0] == m and len(own) <= 2)):
        is_turned = len(own) == 2 and own[1] == m
        raise ValueError(
            f"{argument} has shape {own}, which does not fit levels of shape {shape}: it must be a "
            f"scalar, ({m},), ({m}, 1) or ({m}, groups)." + (" Transpose it." if is_turned else "")
        )
    columns = own[1] if len(own) == 2 else 1
    array = library.astype(library.detached(array), "float32")
    if not bool(xp.all(xp.isfinite(array))):
        raise ValueError(f"{argument} has NaN, infinite values, or values that overflow float32.")
    array = library.reshape(array, (1 if is_scalar else m, columns))
    return xp.broadcast_to(array, (m, columns))


def _spread(library: Library, factors: Array, columns: int) -> Array:
    """With each column repeated, to make this many."""
    m, own = library.shape(factors)
    if own == 0:  # there are no inputs
        return library.zeros((m, columns), "float32", library.device(factors))
    repeated = library.xp.broadcast_to(factors[:, :, None], (m, own, columns // own))
    return library.copy(library.reshape(repeated, (m, columns)))


def _storage_of(library: Library, levels: Array) -> tuple[str, int]:
    """The smallest storage for `levels`, and what it adds to each."""
    least, most = _extreme(library, levels, min), _extreme(library, levels, max)
    if not (least >= -128 and most <= 127) and not (least >= 0 and most <= 255):
        raise ValueError(
            f"levels holds values from {least} to {most}, which is out of range for 8 bits: -128 "
            "to 127, or 0 to 255. Unpack packed words into one level for each weight."
        )
    for name, zero in (("affine4", 0), ("affine4", 8), ("affine4", -least), ("affine8", 0)):
        low, high = STORED_RANGES[name]
        if low <= least + zero and most + zero <= high:
            return name, zero
    return "affine8", -128


def _extreme(library: Library, levels: Array, choose: Callable[..., int]) -> int:
    shape, reduce = library.shape(levels), getattr(library.xp, choose.__name__)
    if 0 in shape:
        return 0
    blocks = (library.rows(levels, rows) for rows in row_blocks(library, levels, shape, 1 << 22))
    # torch cannot compare its wider unsigned integers, nor the standard booleans.
    if library.dtype_name(levels) in ("bool", "uint16", "uint32"):
        blocks = (library.astype(block, "float32") for block in blocks)
    return choose(int(reduce(block)) for block in blocks)
