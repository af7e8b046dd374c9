"""The linear layer ``Y = X Wᵀ + b`` for any array library, under one set of rules."""

from ._attention import attention, attention_vjp
from ._einlinear import einlinear, einlinear_vjp
from ._explain import explain
from ._frozen import FrozenLinear
from ._gradients import linear_vjp
from ._layer import Linear
from ._linear import linear

__version__ = "0.1.0"

__all__ = [
    "FrozenLinear",
    "Linear",
    "attention",
    "attention_vjp",
    "einlinear",
    "einlinear_vjp",
    "explain",
    "linear",
    "linear_vjp",
]
