"""A decoder's step of `attention`: two launches, which read the cache where it lies."""

import cuda_simulator
import layer_reference
import pytest
from layer_reference import sent
from reference import HALVES, assert_close, random
from test_cupy_sources import ARCHITECTURES, checked_ptx, own_sources

from xplinear import attention

pytestmark = pytest.mark.only("cupy-simulated")


@pytest.mark.parametrize("dtype", [*HALVES, "float32", "float64"])
@pytest.mark.parametrize("queries", [1, 3])
def test_two_launches_on_a_strided_cache(xp, queries, dtype):
    keys, depth = 300, 40
    Q, cache = random((2, 6, queries, depth), dtype), random((2, 320, 2, 2, depth), dtype)
    options = {"causal": "lower_right", "grouped": True, "window": (200, 0), "softcap": 2.0}
    options.update(mask=random((2, 1, 1, keys)) > -1, bias=random((1, 6, 1, keys)), sinks=random(6))

    def split(cache):
        return [cache[:, :keys, i].transpose(0, 2, 1, 3) for i in range(2)]

    arrays, keywords = [xp.asarray(Q), *split(xp.asarray(cache))], sent(xp, options)
    with cuda_simulator.record() as seen:
        Y = attention(*arrays, **keywords)
    assert [launch.name for launch in seen.launches] == ["attend_to_split", "join_splits"]
    assert not any((seen.products, seen.copies, seen.waits))
    # The window's keys are two splits.
    assert seen.allocations == [12 * queries * 2 * (depth + 2) * max(Y.itemsize, 4), Y.nbytes]
    expected = layer_reference.attention(Q, *split(cache), **options)
    assert_close(xp, Y, expected, dtype, roundings=1 if dtype in HALVES else 32)
    if queries == 1:
        (source,) = own_sources(seen)
        for architecture in ARCHITECTURES:
            checked_ptx(source, architecture)
