"""The definitions of the activations and their derivatives.

Each keeps NaN, takes its limits at the infinities, and is written so that autograd finds the right
slope at 0. Only relu2 can overflow.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from .._core.typing import Array, Namespace
from .elementwise import clipped

Activation: TypeAlias = Literal[
    "relu",
    "gelu",
    "gelu_tanh",
    "silu",
    "sigmoid",
    "tanh",
    "relu2",
    "quick_gelu",
    "leaky_relu",
    "softplus",
]

# Twice gelu_tanh's own factor, since (1 + tanh u) / 2 = sigmoid(2u).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_LEAK = 0.01
# Beyond this every gate is exactly 0 or 1 in float64, and powers of z cannot overflow.
_SATURATED = 1024.0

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


class Definition(NamedTuple):
    value: Callable[[Namespace, Array], Array]  # (xp, z) → activation(z)
    pull_back: Callable[[Namespace, Array, Array], Array]  # (xp, z, dy) → dy · activation'(z)


def relu(xp: Namespace, z: Array) -> Array:
    return xp.where(z <= 0, xp.zeros_like(z), z)


def pull_back_relu(xp: Namespace, z: Array, dy: Array) -> Array:
    return xp.where(z <= 0, xp.zeros_like(dy), dy)


def gelu(xp: Namespace, z: Array) -> Array:
    return gated(xp, z, lambda z: _normal_cdf(xp, z))


def pull_back_gelu(xp: Namespace, z: Array, dy: Array) -> Array:
    z = _bounded(xp, z)
    density = xp.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    return dy * (_normal_cdf(xp, z) + z * density)


def _with_logistic_gate(linear: float, cubic: float = 0.0) -> Definition:
    """``z · sigmoid(linear · z + cubic · z³)``."""

    def argument(z: Array, cubic: float) -> Array:
        return z * (linear + cubic * z * z) if cubic else z if linear == 1 else linear * z

    def value(xp: Namespace, z: Array) -> Array:
        return gated(xp, z, lambda z: sigmoid(xp, argument(z, cubic)))

    def pull_back(xp: Namespace, z: Array, dy: Array) -> Array:
        z = _bounded(xp, z)
        u = argument(z, cubic)
        return dy * (sigmoid(xp, u) * (1 + argument(z, 3 * cubic) * sigmoid(xp, -u)))

    return Definition(value, pull_back)


def sigmoid(xp: Namespace, z: Array) -> Array:
    negative = z < 0
    small = xp.exp(xp.where(negative, z, -z))
    return xp.where(negative, small, xp.ones_like(small)) / (1 + small)


def pull_back_sigmoid(xp: Namespace, z: Array, dy: Array) -> Array:
    return dy * (sigmoid(xp, z) * sigmoid(xp, -z))


def tanh(xp: Namespace, z: Array) -> Array:
    return xp.tanh(z)


def pull_back_tanh(xp: Namespace, z: Array, dy: Array) -> Array:
    y = xp.tanh(z)
    return dy * (1 - y * y)


def relu2(xp: Namespace, z: Array) -> Array:
    positive = relu(xp, z)
    return positive * positive


def pull_back_relu2(xp: Namespace, z: Array, dy: Array) -> Array:
    return pull_back_relu(xp, z, dy * z * 2)


def leaky_relu(xp: Namespace, z: Array) -> Array:
    return xp.where(z <= 0, _LEAK * z, z)


def pull_back_leaky_relu(xp: Namespace, z: Array, dy: Array) -> Array:
    return xp.where(z <= 0, _LEAK * dy, dy)


def softplus(xp: Namespace, z: Array) -> Array:
    negative = z < 0
    return xp.where(negative, xp.zeros_like(z), z) + xp.log1p(xp.exp(xp.where(negative, z, -z)))


def pull_back_softplus(xp: Namespace, z: Array, dy: Array) -> Array:
    return dy * sigmoid(xp, z)


ACTIVATIONS: dict[str, Definition] = {
    "relu": Definition(relu, pull_back_relu),
    "gelu": Definition(gelu, pull_back_gelu),
    "gelu_tanh": _with_logistic_gate(_LINEAR, _LINEAR * 0.044715),
    "silu": _with_logistic_gate(1),
    "sigmoid": Definition(sigmoid, pull_back_sigmoid),
    "tanh": Definition(tanh, pull_back_tanh),
    "relu2": Definition(relu2, pull_back_relu2),
    "quick_gelu": _with_logistic_gate(1.702),
    "leaky_relu": Definition(leaky_relu, pull_back_leaky_relu),
    "softplus": Definition(softplus, pull_back_softplus),
}


def gated(xp: Namespace, z: Array, gate: Callable[[Array], Array]) -> Array:
    """``z · gate(z)`` for a gate that rises from 0 to 1, with no ∞ · 0 in it or in its slope."""
    bounded = _bounded(xp, z)
    return xp.where(z > _SATURATED, z, bounded * gate(bounded))


def _normal_cdf(xp: Namespace, z: Array) -> Array:
    distance = xp.where(z < 0, -z, z)
    t = 4 / (4 + distance)
    u = 2 * t - 1
    coefficients = _TAIL_FLOAT32 if z.dtype == xp.float32 else _TAIL_FLOAT64
    polynomial = u * coefficients[0]
    for coefficient in coefficients[1:-1]:
        polynomial = (polynomial + coefficient) * u
    tail = xp.exp(-0.5 * distance * distance) * t * (polynomial + coefficients[-1])
    return xp.where(z < 0, tail, 1 - tail)


def _bounded(xp: Namespace, z: Array) -> Array:
    return clipped(xp, z, -_SATURATED, _SATURATED)
