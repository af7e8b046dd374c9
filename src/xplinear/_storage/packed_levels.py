"""Levels as GPTQ, AWQ, MLX and ONNX Runtime pack them. They are unpacked on the host."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._core import dtypes
from .._core.library import Library
from .._core.typing import Array, OwnArray
from .._core.weights import row_runs
from .._plan.frozen.plan import FrozenState
from .._plan.inputs.operands import Operands, gather
from .._plan.inputs.options import checked_count
from . import imported
from .checkpoints import check_is_mapping, missing, names_under
from .tool_configs import LayerConfig, layer_config, unreadable

# What each packing needs, with its words first, and what else it may have.
_WITH_ZEROS = "qweight", "qzeros", "scales"
_NEEDED = {"gptq": _WITH_ZEROS, "gptq_v2": _WITH_ZEROS, "awq": _WITH_ZEROS}
_NEEDED["mlx"] = "weight", "scales", "biases"
_OPTIONAL = "g_idx", "bias"
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # of eight outputs, in their word
_WORDS = "int32", "uint32"
_BYTES_AT_ONCE = 1 << 18
_CHECK_CONFIG = "Check that config is this model's, and that prefix is the layer's whole name."


class _Levels(NamedTuple):
    """``scales · (levels - zeros)``, or with `offsets` instead. Each has a row for each output."""

    levels: OwnArray
    scales: OwnArray
    zeros: OwnArray = None
    offsets: OwnArray = None
    order: OwnArray = None  # of the inputs, where `levels` does not have them in the caller's


def from_checkpoint(
    tensors: Mapping[str, Any], prefix: str, config: Any, activation: Any, quantize_inputs: Any
) -> FrozenState:
    check_is_mapping(tensors)
    own = names_under(tensors, prefix)
    layer = layer_config(config, prefix, _likely_method(tensors, prefix, own))
    needed = _NEEDED[layer.packing]
    for name in needed:
        if name not in own:
            mend = " Load a layer that is not quantized with Linear.from_state_dict."
            raise missing(tensors, prefix + name, mend * ("weight" in own and "scales" not in own))
    # With no prefix, the names with a dot may be other layers'.
    others = [name for name in own if name not in (*needed, *_OPTIONAL)]
    if others := [prefix + name for name in others if prefix or "." not in name]:
        raise unreadable(prefix, f"it also has {others}, which may change what it computes")
    named = {name: tensors[prefix + name] for name in (*needed, *_OPTIONAL) if name in own}
    operands = gather(named)
    arrays = dict(zip(named, operands.arrays, strict=True))
    library = operands.backend.library
    host = {name: _on_host(library, array) for name, array in arrays.items() if name != "bias"}
    for name in needed:
        is_words = name in ("qweight", "qzeros", "weight")
        if host[name].ndim != 2 or (host[name].dtype.name in _WORDS) != is_words:
            kind = "32-bit words" if is_words else "floating numbers"
            cause = f"{name} is {host[name].dtype} of shape {host[name].shape}"
            raise unreadable(prefix, f"{cause}, and not a matrix of {kind}")
    read = {"mlx": _mlx, "awq": _awq}.get(layer.packing, _gptq)
    options = activation, quantize_inputs, layer.group_size
    return _layer(operands, read(prefix, layer, host), layer.bits, named.get("bias"), options)


def from_matmul_nbits(
    named: Mapping[str, Any], sizes: Mapping[str, Any], activation: Any, quantize_inputs: Any
) -> FrozenState:
    """`named` has the node's inputs, and `sizes` its attributes."""
    n, m, size, bits = (checked_count(name, value) for name, value in sizes.items())
    if bits not in (2, 4, 8):
        raise ValueError(f"bits is {bits}. Valid values: 2, 4, 8.")
    if size < 16 or size.bit_count() != 1:
        raise ValueError(f"block_size is {size}, but must be a power of two from 16 up.")
    given = {name: a for name, a in named.items() if a is not None or name in ("B", "scales")}
    operands = gather(given)
    arrays, library = dict(zip(given, operands.arrays, strict=True)), operands.backend.library
    blocks = -(-n // size)

    def matrix(name: str, columns: int, valid: tuple[str, ...]) -> OwnArray:
        if (dtype := library.dtype_name(arrays[name])) not in valid:
            raise TypeError(f"{name} has dtype {dtype}, but must have {' or '.join(valid)}.")
        array = _on_host(library, arrays[name])
        if array.size != m * columns or (array.ndim > 1 and len(array) != m):
            raise ValueError(
                f"{name} has shape {array.shape}, but {dict(sizes)} need {m} rows of {columns}. "
                "Pass the node's own inputs and attributes."
            )
        return array.reshape(m, columns)

    reals = tuple(dtypes.REALS)
    levels = _fields(matrix("B", blocks * size * bits // 8, ("uint8",)), bits)[:, :n]
    zeros: Any = 2 ** (bits - 1)
    if "zeros" in arrays and library.dtype_name(arrays["zeros"]) == "uint8":
        zeros = _fields(matrix("zeros", -(-blocks * bits // 8), ("uint8",)), bits)[:, :blocks]
    elif "zeros" in arrays:
        zeros = matrix("zeros", blocks, ("uint8", *reals))
    found = _Levels(levels, matrix("scales", blocks, reals), zeros)
    return _layer(operands, found, bits, named["b"], (activation, quantize_inputs, size))


def _likely_method(tensors: Mapping[str, Any], prefix: str, own: list[str]) -> str:
    """GPTQ has a column of words for each output, and AWQ one for each eight."""
    if "qweight" not in own:
        return "mlx"
    columns = {np.shape(tensors[prefix + name])[1:] for name in _WITH_ZEROS[::2] if name in own}
    return "gptq" if len(columns) == 1 else "awq"


def _gptq(prefix: str, layer: LayerConfig, host: Mapping[str, OwnArray]) -> _Levels:
    """Levels are packed along the inputs, and zero points along the outputs."""
    bits, (words, m) = layer.bits, host["qweight"].shape
    n = words * 32 // bits
    groups = _groups(layer, n)
    shapes = {"qweight": (n * bits / 32, m), "qzeros": (groups, m * bits / 32)}
    _check_shapes(prefix, layer, host, shapes | {"scales": (groups, m), "g_idx": (n,)})
    zeros = _fields(host["qzeros"], bits)
    if layer.packing == "gptq":
        zeros = _zeros_plus_one(prefix, layer, host["qzeros"])
    middle = 2 ** (bits - 1)
    if layer.is_symmetric and any(np.all(zeros == middle + slip) for slip in (-1, 1)):
        cause = f"it is symmetric, but as {layer.packing} its zero points are not {middle}"
        mend = "Its config names the wrong one of the formats gptq and gptq_v2: pass the other."
        raise unreadable(prefix, cause, mend)
    levels, order = _fields(host["qweight"].T, bits), None
    in_turn = np.arange(n) // (layer.group_size or max(n, 1))
    if "g_idx" not in host and layer.needs_g_idx and groups > 1:
        raise unreadable(prefix, "config has desc_act, but there is no g_idx", _CHECK_CONFIG)
    if not np.array_equal(host.get("g_idx", in_turn), in_turn):
        order = np.argsort(host["g_idx"], kind="stable")  # brings each group's inputs together
        if not np.array_equal(host["g_idx"][order], in_turn):
            cause = f"g_idx does not make groups of {layer.group_size or n}"
            raise unreadable(prefix, cause, _CHECK_CONFIG)
        levels = levels.take(order, axis=1)
    return _Levels(levels, host["scales"].T, zeros.T, order=order)


def _zeros_plus_one(prefix: str, layer: LayerConfig, words: OwnArray) -> OwnArray:
    """The format "gptq" stores each zero point less 1, and tools differ in what that makes of 0."""
    bits, largest = layer.bits, 2**layer.bits - 1
    stored = _fields(words, bits)
    if not np.any(stored == largest):
        return stored + 1
    if 32 % bits == 0:
        borrowed = _fields(words.astype("uint32") + np.uint32(0xFFFFFFFF // largest), bits)
        if layer.borrows or np.array_equal(borrowed, (stored + 1) & largest):
            return borrowed
    raise unreadable(
        prefix,
        "it has zero points of 0 in the format gptq, which tools write in different ways (AutoGPTQ "
        "loses their neighbours), and config's meta names no tool whose way is known",
        "Save it in the format gptq_v2 with the tool that wrote it, or quantize with sym=True.",
    )


def _awq(prefix: str, layer: LayerConfig, host: Mapping[str, OwnArray]) -> _Levels:
    """Both levels and zero points are packed along the outputs."""
    n, words = host["qweight"].shape
    groups = _groups(layer, n)
    _check_shapes(prefix, layer, host, {"qzeros": (groups, words), "scales": (groups, 8 * words)})
    places = (8 * np.arange(words)[:, None] + _AWQ_PLACES).ravel()
    levels, zeros = (_fields(host[name], 4).T[places] for name in ("qweight", "qzeros"))
    return _Levels(levels, host["scales"].T, zeros)


def _mlx(prefix: str, layer: LayerConfig, host: Mapping[str, OwnArray]) -> _Levels:
    """Levels are packed along the inputs, and `biases` are the offsets."""
    m, words = host["weight"].shape
    factors = m, words * 32 / layer.bits / (layer.group_size or -1)
    _check_shapes(prefix, layer, host, {"scales": factors, "biases": factors})
    return _Levels(_fields(host["weight"], layer.bits), host["scales"], offsets=host["biases"])


def _groups(layer: LayerConfig, n: int) -> int:
    return 1 if layer.group_size is None else -(-n // layer.group_size)


def _check_shapes(
    prefix: str, layer: LayerConfig, host: Mapping[str, OwnArray], wanted: Mapping[str, Any]
) -> None:
    """All but the words must be among those `wanted`."""
    for name, array in host.items():
        if array.shape != wanted.get(name, array.shape if name.endswith("weight") else None):
            cause = f"{name} has shape {array.shape}, which does not fit {layer.packing} with "
            groups = f"groups of {layer.group_size}" if layer.group_size else "one group"
            raise unreadable(prefix, f"{cause}{layer.bits} bits and {groups}", _CHECK_CONFIG)


def _fields(words: OwnArray, bits: int) -> OwnArray:
    """Each row as a stream of `bits`-wide fields, the first in the lowest bits, as uint8."""
    (m, count), little = words.shape, words.dtype.newbyteorder("<")
    period = math.lcm(bits, 8) // bits  # fields after which one starts a byte again
    step = period * bits // 8
    fields = np.empty((m, count * words.itemsize * 8 // bits), "uint8")
    for run in row_runs((m, count * words.itemsize), _BYTES_AT_ONCE):
        rows = run or slice(None)
        data = np.ascontiguousarray(words[rows], little).view("uint8")
        for field in range(period):
            byte, shift = divmod(field * bits, 8)
            found = data[:, byte::step] >> shift
            if shift + bits > 8:
                found |= data[:, byte + 1 :: step] << (8 - shift)
            fields[rows, field::period] = found & (2**bits - 1)
    return fields


def _on_host(library: Library, array: Array) -> OwnArray:
    is_real = library.dtype_name(array) in dtypes.REALS
    return library.to_numpy(library.astype(array, "float32") if is_real else array)


def _layer(
    operands: Operands, found: _Levels, bits: int, b: Any, options: tuple[Any, Any, int | None]
) -> FrozenState:
    library, middle = operands.backend.library, 2 ** (bits - 1)
    levels, offsets = found.levels, found.offsets
    if offsets is None and np.all(found.zeros == middle):  # which saves the offsets' memory
        levels -= middle
        levels = levels.view("int8")
    elif offsets is None:
        with np.errstate(all="ignore"):
            offsets = -found.scales * found.zeros

    def sent(array: OwnArray) -> Any:
        return (
            None if array is None else library.from_numpy(array, array.dtype.name, operands.device)
        )

    per_input = {} if found.order is None else {"order": sent(found.order.astype("int32"))}
    arrays = sent(levels), sent(found.scales), sent(offsets)
    return imported.from_quantized(*arrays, b, *options, per_input=per_input)
