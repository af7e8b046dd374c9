"""`from_checkpoint` on MLX's checkpoints, with MLX as the writer."""

import mlx.core as mx
import numpy as np
import pytest
from reference import random

from xplinear import FrozenLinear


def checkpoint(dtype=mx.float16, **config):
    arrays = mx.quantize(mx.array(random((6, 384))).astype(dtype), **config)
    names = "up.weight", "up.scales", "up.biases"
    return arrays, dict(zip(names, arrays, strict=False))


@pytest.mark.parametrize(("dtype", "group_size"), [(mx.bfloat16, 32), (mx.float16, 128)], ids=str)
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_the_weights_are_those_that_mlx_reads(bits, dtype, group_size):
    own = {"bits": bits, "group_size": group_size}
    (words, *factors), tensors = checkpoint(dtype, **own)
    layer = FrozenLinear.from_checkpoint(tensors, "up.", {"bits": 4, "group_size": 64, "up": own})
    expected = mx.dequantize(words, *(array.astype(mx.float32) for array in factors), **own)
    np.testing.assert_allclose(layer.thaw().weight, expected, rtol=0, atol=1e-6)


def test_another_mode_or_number_of_bits_is_refused():
    for written, told in [({"mode": "mxfp4"}, {"mode": "mxfp4"}), ({"bits": 6}, {})]:
        with pytest.raises(ValueError, match="cannot be read exactly"):
            FrozenLinear.from_checkpoint(
                checkpoint(**written)[1], "up.", {"bits": 4, "group_size": 64} | told
            )
