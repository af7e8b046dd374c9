"""NumPy: the compiled kernel where it wins, BLAS elsewhere."""

from functools import partial

import numpy as np

from ..._core import calls
from ..._core.indexed import ExpertGradientCall, IndexedCall
from ..._core.routes import Backend
from ..._kernel import attention as kernel_attention
from ..._kernel import indexed
from ..._kernel import routes as kernel
from ..._kernel.access import Access
from ..._kernel.encode import encode_route
from ..._standard.contraction import TINY_BATCHES
from .. import accelerate, grouped
from ..blockwise import Blockwise
from ..reordered import REORDERED
from . import blas
from .library import NumPyLibrary


class NumPyAccess(Access):
    left_to_library = staticmethod(partial(accelerate.rows_left_to, "numpy"))


ACCESS = NumPyAccess()
# A 512 x 512 block of float32 scores is 1 MiB, about one core's L2 cache.
BLOCKWISE = Blockwise(np, side=512)

BACKEND = Backend(
    NumPyLibrary("numpy"),
    {
        calls.LinearCall: (
            TINY_BATCHES,
            blas.integer_route,
            partial(kernel.linear, ACCESS),
            blas.floating_route,
        ),
        calls.FrozenCall: (REORDERED, partial(kernel.frozen, ACCESS)),
        calls.EncodeCall: (partial(encode_route, ACCESS),),
        calls.RowsCall: (REORDERED, partial(kernel.rows, ACCESS)),
        calls.ArrangeCall: (partial(kernel.arrange, ACCESS),),
        IndexedCall: (partial(indexed.product, ACCESS), grouped.INDEXED),
        ExpertGradientCall: (partial(indexed.gradients, ACCESS), grouped.GRADIENTS),
        calls.ActivationCall: (partial(kernel.activation, ACCESS),),
        calls.AttentionCall: (partial(kernel_attention.forward, ACCESS), BLOCKWISE.attention),
        calls.AttentionGradientCall: (
            partial(kernel_attention.backward, ACCESS),
            BLOCKWISE.gradients,
        ),
    },
)
