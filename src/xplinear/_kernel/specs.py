"""What the kernel cannot see in a buffer: dtypes and options, as codes from its own tables."""

import struct

from . import native


def types(*dtypes: str | None) -> list[int]:
    """None stands for an operand that is absent, or a number."""
    return [native.TYPES.index(dtype or "float32") for dtype in dtypes]


def knows_activation(activation: str | None) -> bool:
    return activation is None or activation in native.ACTIVATIONS


def spec(
    x: str,
    w: str | None,
    b: str | None,
    y: str,
    activation: str | None,
    *,
    layout: str = "out_in",
    batch_ndim: int = 0,
    may_pair: bool = False,
    packed_as: str | None = None,
) -> bytes:
    """`may_pair` allows the CPU's bfloat16 instructions, which take subnormal numbers as zero."""
    codes = types(x, w, b, y)
    if packed_as is not None:
        codes[1] = native.FORMATS.index(packed_as)
    codes.append(native.ACTIVATIONS.index(activation or "identity"))
    return bytes([*codes, layout == "in_out", batch_ndim, may_pair])


def packed_options(
    parameters: tuple[int, ...], *, rounds_inputs: bool = False, is_transposed: bool = False
) -> bytes:
    """What follows the spec of a product with packed weights."""
    return struct.pack("5q", *parameters, rounds_inputs, is_transposed)
