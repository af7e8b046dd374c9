"""PyTorch: the CPU kernel where torch cannot tell the difference, else torch's own functions."""

import array_api_compat.torch as xp

from ..._core import calls
from ..._core.indexed import ExpertGradientCall, IndexedCall
from ..._core.routes import Backend, Composed
from .. import accelerate, grouped
from . import attention, autograd, cpu_attention, functional, integers, kernel, weights
from .library import TorchLibrary

BACKEND = Backend(
    TorchLibrary("torch", xp),
    {
        calls.LinearCall: (
            integers.linear_route,
            accelerate.leaving_large_products(kernel.linear_route),
            functional.linear_route,
        ),
        calls.FrozenCall: (kernel.frozen_route, Composed(autograd.frozen_route)),
        calls.FrozenGradientCall: (kernel.frozen_gradient_route,),
        calls.RowsCall: (kernel.rows_route,),
        calls.EncodeCall: (weights.encode_route,),
        calls.ArrangeCall: (weights.packed_route, weights.plain_route),
        IndexedCall: (accelerate.leaving_large_groups(kernel.indexed_route), grouped.INDEXED),
        ExpertGradientCall: (kernel.expert_gradient_route, grouped.GRADIENTS),
        calls.ActivationCall: (functional.activation_route,),
        calls.AttentionCall: (cpu_attention.kernel_route, cpu_attention.route, attention.route),
        calls.SavingAttentionCall: (cpu_attention.saving_route,),
        calls.AttentionGradientCall: (cpu_attention.gradient_route,),
    },
)
