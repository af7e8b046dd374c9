"""CuPy: cuBLAS for the products, and CUDA kernels of our own around them."""

import cupy

from ..._core import calls
from ..._core.indexed import IndexedCall
from ..._core.routes import Backend, Composed
from ..blockwise import Blockwise
from ..reordered import REORDERED
from . import decoding, frozen, indexed, prompts, routes
from .library import CuPyLibrary

# A block of float32 scores is 36 MiB. Each costs some twenty launches, so fewer are better.
# The gradients stay in float32: they subtract nearly equal products, whose roundings would remain.
_BLOCKWISE = Blockwise(cupy, side=3072)

BACKEND = Backend(
    CuPyLibrary("cupy"),
    {
        calls.LinearCall: (routes.linear_route,),
        calls.FrozenCall: (
            REORDERED,
            Composed(frozen.widening_route),
            frozen.in_place_route,
            frozen.fused_route,
            frozen.half_route,
        ),
        calls.DecodeCall: (frozen.decode_route,),
        IndexedCall: (indexed.fused_route, frozen.experts_route, Composed(indexed.tiled_route)),
        calls.ActivationCall: (routes.activation_route,),
        calls.AttentionCall: (decoding.route, prompts.route, _BLOCKWISE.attention),
        calls.AttentionGradientCall: (_BLOCKWISE.gradients,),
    },
)
