"""The recipes for GPTQ and AWQ, on checkpoints that are packed as those tools pack them.

`for_mlx` and `onnx_models` check the other recipes, with their own libraries as the writers.
"""

import numpy as np
import pytest
from recipes import recipes
from reference import assert_close, random, widen

M, N, SIZE = 32, 160, 64  # the last group is short
IN_TURN = np.arange(N) // SIZE


def words(fields, bits, order=None):
    """Along the last axis, with field `order[i]` of each word in its `i`th place."""
    each = fields.reshape(len(fields), -1, 32 // bits).astype("uint32")
    shifts = np.arange(0, 32, bits, dtype="uint32")
    return np.bitwise_or.reduce(each[..., order or slice(None)] << shifts, axis=2).view("int32")


def quantized(bits, groups):
    """Levels, zero points and scales with a column for each output, and W."""
    rng, count = np.random.default_rng(bits), groups.max() + 1
    levels, zeros = rng.integers(0, 2**bits, (N, M)), rng.integers(0, 2**bits, (count, M))
    zeros[0, ::5], zeros[-1, 1::7] = 0, 2**bits - 1
    scales = random((count, M), "float16")
    return levels, zeros, scales, (widen(scales)[groups] * (levels - zeros[groups])).T


def gptq(bits=4, writer="word", groups=IN_TURN):
    levels, zeros, scales, W = quantized(bits, groups)
    qzeros = {
        "v2": words(zeros, bits),
        "word": words(zeros, bits) - words(np.ones_like(zeros), bits),
        "field": words((zeros - 1) % 2**bits, bits),
    }[writer]
    qweight, b = words(levels.T, bits).T, random(M)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": groups, "bias": b}, W


def awq():
    levels, zeros, scales, W = quantized(4, np.arange(N) // 32)
    qweight, qzeros = (words(each, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (levels, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, W


@pytest.mark.only("numpy")
@pytest.mark.parametrize("writer", ["word", "field", "v2"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gptq_with_zero_points_of_0_and_scattered_groups(xp, bits, writer):
    tensors, W = gptq(bits, writer, np.random.default_rng(0).permutation(IN_TURN))
    version = "gptq_v2" if writer == "v2" else "gptq"
    config = {"bits": bits, "group_size": SIZE, "checkpoint_format": version}
    layer, order = recipes.from_gptq(tensors, "", config, by_field=writer == "field")
    assert_close(xp, layer.thaw().weight, W[:, order], "float32")
    np.testing.assert_array_equal(layer.thaw().bias, tensors["bias"])


@pytest.mark.only("numpy")
def test_gptq_with_no_groups_and_no_g_idx(xp):
    tensors, W = gptq(groups=0 * IN_TURN)
    del tensors["g_idx"]
    layer, _ = recipes.from_gptq(tensors, "", {"bits": 4, "group_size": -1})
    assert_close(xp, layer.thaw().weight, W, "float32")


@pytest.mark.parametrize(
    "changes",
    [
        {"bits": 3},
        {"bits": 8},
        {"group_size": 32},
        {"checkpoint_format": "marlin"},
        {"is_marlin_format": True},
    ],
    ids=str,
)
def test_gptq_refuses_what_it_cannot_read(changes):
    with pytest.raises(ValueError, match="reads only"):
        recipes.from_gptq(gptq()[0], "", {"bits": 4, "group_size": SIZE} | changes)


@pytest.mark.only("numpy")
def test_awq(xp):
    tensors, W = awq()
    layer = recipes.from_awq(tensors, "", {"bits": 4, "group_size": 32, "version": "GEMM"})
    assert_close(xp, layer.thaw().weight, W, "float32")


def test_awq_refuses_what_it_cannot_read():
    config = {"bits": 4, "group_size": 32}
    for tensors, changes in [(awq(), {"version": "gemv"}), (awq(), {"bits": 8}), (gptq(), {})]:
        with pytest.raises(ValueError, match="reads only"):
            recipes.from_awq(tensors[0], "", config | changes)
    with pytest.raises(ValueError, match="reads only"):
        recipes.from_gptq(awq()[0], "", config)
