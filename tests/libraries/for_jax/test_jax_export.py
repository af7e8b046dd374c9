"""`jax.export` follows symbolic batch and sequence lengths."""

import jax
import numpy as np
import pytest
from jax import export
from traced_calls import CASES, LENGTHS, Case

from xplinear import Linear


def frozen_layers():
    layer = Linear.init(4, 3, like=jax.numpy.zeros(0), rng=0)
    layers = [layer.freeze(storage) for storage in (None, "float16", "bfloat16", "int8")]
    return Case(lambda X: tuple(frozen(X) for frozen in layers), "BL4")


@pytest.mark.parametrize("name", [*CASES, "frozen"])
def test_symbolic_shapes(name):
    case, scope = CASES.get(name) or frozen_layers(), export.SymbolicScope()
    specs = [
        jax.ShapeDtypeStruct(export.symbolic_shape(",".join(axes), scope=scope), array.dtype)
        for axes, array in zip(case.axes(), case.arrays(1, 1, 1), strict=True)
    ]
    exported = export.export(jax.jit(case.function))(*specs)
    arrays = case.arrays(*LENGTHS[1])
    for found, expected in zip(exported.call(*arrays), case.function(*arrays), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4, strict=True)
