"""The linear layer ``Y = X Wᵀ + b`` for any array library, under one set of rules."""

from ._api.attention import attention, attention_vjp
from ._api.einlinear import einlinear, einlinear_vjp
from ._api.explain import explain
from ._api.indexed import indexed_linear, indexed_linear_vjp
from ._api.layers import FrozenLinear, Linear
from ._api.linear import linear, linear_vjp
from ._core.typing import Layout
from ._standard.activations import Activation
from ._standard.formats import Storage

__version__ = "0.4.0"

__all__ = [
    "Activation",
    "FrozenLinear",
    "Layout",
    "Linear",
    "Storage",
    "attention",
    "attention_vjp",
    "einlinear",
    "einlinear_vjp",
    "explain",
    "indexed_linear",
    "indexed_linear_vjp",
    "linear",
    "linear_vjp",
]
