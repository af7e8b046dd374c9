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
) -> bytes:
    """`may_pair` allows the CPU's bfloat16 instructions, which take subnormal numbers as zero."""
    codes = types(x, w, b, y)
    codes.append(native.ACTIVATIONS.index(activation or "identity"))
    return bytes([*codes, layout == "in_out", batch_ndim, may_pair])


def packed(
    x: str,
    b: str | None,
    y: str,
    activation: str | None,
    code: tuple[int, ...],
    rounds_inputs: bool,
    *,
    is_transposed: bool = False,
) -> bytes:
    """For weights in the format with this `code`. A gradient's product never rounds its inputs."""
    plain = spec(x, None, b, y, activation)
    options = struct.pack("6q", *code[1:], rounds_inputs and not is_transposed, is_transposed)
    return bytes([plain[0], code[0], *plain[2:]]) + options
