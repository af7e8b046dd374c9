"""Weights as they are."""

from ..._core.weights import Format, Part

UNCHANGED = Format(
    name=None,
    parts=lambda library, device, dtype, n: {"values": Part(dtype, n)},
    encode=lambda library, W: {"values": W},
    decode=lambda library, n, values: values,
)
