"""PyTorch: the CPU kernel where torch cannot tell the difference, else torch's own functions."""

from ..._core import calls
from ..._core.indexed import ExpertGradientCall, IndexedCall
from ..._core.routes import Backend, Composed
from ..._standard.contraction import TINY_BATCHES
from .. import grouped
from ..reordered import REORDERED
from . import attention, autograd, decoding, functional, integers, weights
from .library import LIBRARY
from .operators import attention as cpu_attention
from .operators import frozen, indexed, linear

BACKEND = Backend(
    LIBRARY,
    {
        calls.LinearCall: (
            TINY_BATCHES,
            Composed(integers.linear_route),
            linear.route,
            functional.linear_route,
        ),
        calls.FrozenCall: (
            REORDERED,
            frozen.route,
            Composed(autograd.frozen_route),
            Composed(decoding.route),
        ),
        calls.RowsCall: (REORDERED, frozen.rows_route),
        calls.EncodeCall: (weights.encode_route,),
        calls.ArrangeCall: (weights.packed_route, weights.plain_route),
        IndexedCall: (indexed.route, grouped.INDEXED),
        ExpertGradientCall: (indexed.gradient_route, grouped.GRADIENTS),
        calls.ActivationCall: (functional.activation_route,),
        calls.AttentionCall: (cpu_attention.route, attention.route),
        calls.AttentionGradientCall: (cpu_attention.gradient_route,),
    },
    frozen.compiled_layer,
)
