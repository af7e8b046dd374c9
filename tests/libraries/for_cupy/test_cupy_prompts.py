"""`attention` with many queries: two products and two kernels for a block."""

import cuda_simulator
import layer_reference
import numpy as np
import pytest
from layer_reference import sent
from reference import HALVES, assert_close, random
from test_cupy_sources import ARCHITECTURES, checked_ptx, own_sources

from xplinear import attention
from xplinear._backends.cupy import prompts

counts = pytest.mark.only("cupy-simulated")


@counts
@pytest.mark.parametrize("dtype", [*HALVES, "float32", "float64"])
def test_one_block_is_four_launches_with_every_option(xp, dtype):
    arrays = [random((1, length, 3, 8), dtype).swapaxes(1, 2) for length in (17, 45, 45)]
    options = {"causal": "lower_right", "window": (20, 0), "softcap": 2.0, "sinks": random(3)}
    options.update(mask=random((17, 45)) > -1, bias=random((1, 3, 1, 45)))
    given = [xp.asarray(array.swapaxes(1, 2)).swapaxes(1, 2) for array in arrays]
    keywords = sent(xp, options)
    with cuda_simulator.record() as seen:
        Y = attention(*given, **keywords)
    assert [launch.name for launch in seen.launches] == ["weigh", "join_blocks"]
    assert [product.dtype for product in seen.products] == [dtype] * 2
    assert not any((seen.copies, seen.waits))
    expected = layer_reference.attention(*arrays, **options)
    assert_close(xp, Y, expected, dtype, roundings=1 if dtype in HALVES else 32)
    if dtype == "float16":
        checked_ptx(*own_sources(seen), ARCHITECTURES[0])


@pytest.mark.parametrize(("heads", "shared"), [(4, 2), (2, 2), (3, 1)])
@pytest.mark.parametrize(("causal", "window"), [(False, None), ("lower_right", (9, 0))])
@pytest.mark.parametrize(("dtype", "S"), [("float16", 37), ("float32", 11)])
def test_many_small_blocks(xp, monkeypatch, dtype, S, causal, window, heads, shared):
    limits = {"KEYS": 16, "SCORES": 500, "QUERIES": 13, "CAUSAL_QUERIES": 7}
    for name, limit in limits.items():
        monkeypatch.setattr(prompts, f"_MOST_{name}", limit)
    shapes = (2, heads, 20, 5), (2, shared, S, 5), (2, shared, S, 3)
    Q, K, V = (random(shape, dtype) for shape in shapes)
    options = {"causal": causal, "window": window, "grouped": True, "sinks": random(heads)}
    options.update(mask=random((2, 1, 20, S)) > -0.5, bias=random((1, heads, 20, S)))
    options["mask"][1, :, 15] = False
    Y = attention(xp.asarray(Q), xp.asarray(K), xp.asarray(V)[..., ::-1], **sent(xp, options))
    expected = layer_reference.attention(Q, K, V[..., ::-1], **options)
    assert_close(xp, Y, expected, dtype, roundings=1 if dtype in HALVES else 32)


@pytest.mark.parametrize(("dtype", "largest"), [("float16", 65504), ("bfloat16", 3e38)])
def test_rounded_weights_still_average_huge_values(xp, dtype, largest):
    Q, K, V = np.zeros((17, 2), dtype), random((300, 2), dtype), np.full((300, 2), largest, dtype)
    assert (xp.to_numpy(attention(*map(xp.asarray, (Q, K, V)))) == V[0]).all()


def test_tiny_weights_count_in_float16(xp):
    Q, V, bias = np.zeros((17, 1), "float16"), np.full((200, 1), 6e4, "float16"), np.zeros(200, "f")
    V[0], bias[0] = 0, 18
    Y = attention(xp.asarray(Q), xp.asarray(V), xp.asarray(V), bias=xp.asarray(bias))
    assert_close(xp, Y, layer_reference.attention(Q, V, V, bias=bias), "float16", roundings=2)
