"""The activations and their derivatives, against the array API standard alone.

Each keeps NaN, cannot overflow, and is written so that autograd finds the right slope at 0.
"""

import math
from typing import TYPE_CHECKING, Any

from .._typing import Array

if TYPE_CHECKING:
    from .portable import Backend

# gelu_tanh(z) = z · sigmoid(z · (_LINEAR + _CUBIC · z²)), since (1 + tanh u) / 2 = sigmoid(2u).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715
# Beyond this both GELUs' gates are exactly 0 or 1 in float64, and powers of z cannot overflow.
_SATURATED = 40.0

# The standard has no erf. For a ≥ 0, Φ(-a) = exp(-a²/2) · t · P(2t - 1) with t = 4 / (4 + a).
# P, highest power first, is mpmath.chebyfit of that equation over a ≤ 15 (error 2e-8) for
# float32 and a ≤ 40 (error 9e-17) for float64.
# fmt: off
_TAIL_FLOAT32 = (
    0.00010873250528788211, -0.00040107820356065815, -0.0009206617470058719,
    0.0018960832053156944, 0.015110129056162153, 0.046627654375373744, 0.09678353711412328,
    0.1519743012499531, 0.18882129313624557,
)
_TAIL_FLOAT64 = (
    1.938514025422759e-09, -3.3305284525845056e-09, -1.54079194111681e-08, 3.74292234683558e-08,
    6.12594105751081e-08, -2.533404230732856e-07, -1.5274569075613358e-07, 1.4784972038595835e-06,
    1.7705474884967622e-07, -8.785495893842533e-06, -4.7644682670621476e-07,
    5.777355693352388e-05, 3.3335964036489524e-05, -0.00040770458737036285,
    -0.0008699230793804824, 0.0018850472394628139, 0.01509914372202384, 0.04663046448999607,
    0.09678435018556969, 0.15197416049297216, 0.18882128260393782,
)
# fmt: on


def apply(backend: "Backend", z: Array, activation: str) -> Array:
    xp = backend.xp
    if activation == "relu":
        return xp.where(z <= 0, xp.zeros_like(z), z)
    if activation == "tanh":
        return xp.tanh(z)
    if activation == "sigmoid":
        return _sigmoid(xp, z)
    if activation == "silu":
        return z * _sigmoid(xp, z)
    bounded = _bounded(xp, z)
    if activation == "gelu":
        return z * backend.normal_cdf(bounded)
    return z * _sigmoid(xp, bounded * (_LINEAR + _CUBIC * bounded * bounded))


def pull_back(backend: "Backend", z: Array, dy: Array, activation: str) -> Array:
    """``dy * activation'(z)``."""
    xp = backend.xp
    if activation == "relu":
        return xp.where(z <= 0, xp.zeros_like(dy), dy)
    if activation == "tanh":
        tanh = xp.tanh(z)
        return dy * (1 - tanh * tanh)
    if activation == "sigmoid":
        return dy * (_sigmoid(xp, z) * _sigmoid(xp, -z))
    if activation == "silu":
        return dy * (_sigmoid(xp, z) * (1 + z * _sigmoid(xp, -z)))
    z = _bounded(xp, z)
    if activation == "gelu":
        density = xp.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        return dy * (backend.normal_cdf(z) + z * density)
    u = z * (_LINEAR + _CUBIC * z * z)
    return dy * (_sigmoid(xp, u) * (1 + z * (_LINEAR + 3 * _CUBIC * z * z) * _sigmoid(xp, -u)))


def normal_cdf(backend: "Backend", z: Array) -> Array:
    xp = backend.xp
    distance = xp.where(z < 0, -z, z)
    t = 4 / (4 + distance)
    u = 2 * t - 1
    coefficients = _TAIL_FLOAT64 if backend.dtype_name(z) == "float64" else _TAIL_FLOAT32
    polynomial = u * coefficients[0]
    for coefficient in coefficients[1:-1]:
        polynomial = (polynomial + coefficient) * u
    tail = xp.exp(-0.5 * distance * distance) * t * (polynomial + coefficients[-1])
    return xp.where(z < 0, tail, 1 - tail)


def _sigmoid(xp: Any, z: Array) -> Array:
    negative = z < 0
    small = xp.exp(xp.where(negative, z, -z))
    return xp.where(negative, small, xp.ones_like(small)) / (1 + small)


def _bounded(xp: Any, z: Array) -> Array:
    return xp.clip(z, -_SATURATED, _SATURATED)
