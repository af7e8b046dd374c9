"""PyTorch: the CPU kernel where torch cannot tell the difference, else torch's own functions."""

from ..._core import calls
from ..._core.indexed import ExpertGradientCall, IndexedCall
from ..._core.routes import Backend, Composed
from .. import accelerate, grouped
from . import attention, autograd, cpu_attention, functional, integers, kernel, weights
from .library import LIBRARY
from .operators import attention as attention_operator
from .operators import frozen as frozen_operators
from .operators import indexed as indexed_operators
from .operators import linear as linear_operator

BACKEND = Backend(
    LIBRARY,
    {
        calls.LinearCall: (
            integers.linear_route,
            accelerate.leaving_large_products(kernel.linear_route),
            linear_operator.route,
            functional.linear_route,
        ),
        calls.FrozenCall: (
            kernel.frozen_route,
            frozen_operators.route,
            Composed(autograd.frozen_route),
        ),
        calls.FrozenGradientCall: (kernel.frozen_gradient_route, frozen_operators.gradient_route),
        calls.RowsCall: (kernel.rows_route, frozen_operators.rows_route),
        calls.EncodeCall: (weights.encode_route,),
        calls.ArrangeCall: (weights.packed_route, weights.plain_route),
        IndexedCall: (
            accelerate.leaving_large_groups(kernel.indexed_route),
            indexed_operators.route,
            grouped.INDEXED,
        ),
        ExpertGradientCall: (kernel.expert_gradient_route, grouped.GRADIENTS),
        calls.ActivationCall: (functional.activation_route,),
        calls.AttentionCall: (
            cpu_attention.kernel_route,
            attention_operator.route,
            cpu_attention.route,
            attention.route,
        ),
        calls.SavingAttentionCall: (cpu_attention.saving_route,),
        calls.AttentionGradientCall: (cpu_attention.gradient_route,),
    },
    frozen_operators.compiled_layer,
)
