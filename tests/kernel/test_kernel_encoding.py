"""The kernel's encoder gives the definition's bits."""

import pickle

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from xplinear import Linear
from xplinear._dispatch import NUMPY
from xplinear._kernel import native
from xplinear._standard.formats import FORMATS


@pytest.mark.parametrize("n", [1, 31, 32, 45, 256])
def test_int8_over_the_whole_range(n):
    rng = np.random.default_rng(n)
    sizes = np.geomspace(1e-46, 5e37, 400)[:, None]
    W = np.concatenate(
        [rng.standard_normal((400, n)) * sizes, rng.integers(-254, 255, (50, n)) / 2]
    )
    W = W.astype(np.float32)
    with np.errstate(all="ignore"):
        wanted = FORMATS["int8"].encode(NUMPY.library, W)
    found = {name: np.empty(part.shape, part.dtype) for name, part in wanted.items()}
    assert native.encode("int8", W, found["values"], found["scales"])
    state = Linear(np.asfortranarray(W)).freeze("int8").__getstate__()
    for name, part in wanted.items():
        np.testing.assert_array_equal(found[name], part)
        np.testing.assert_array_equal(state[name], part)


@pytest.mark.parametrize("n", [1, 31, 32, 45, 288])
def test_int4_over_the_whole_range(n):
    rng = np.random.default_rng(n)
    sizes = np.geomspace(1e-46, 1e5, 600)[:, None]
    ties = rng.integers(-16, 17, (50, n)) / 2
    W = np.concatenate([rng.standard_normal((600, n)) * sizes, ties, ties * 65504]).astype("f4")
    with np.errstate(all="ignore"):
        wanted = FORMATS["int4"].encode(NUMPY.library, W)["values"]
    found = np.empty(wanted.shape, np.uint8)
    assert native.encode("q4_0", W, found)
    np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(Linear(W).freeze("int4").__getstate__()["values"], wanted)
    for unfit in np.nan, np.inf, -524033:
        W[-1, -1] = unfit
        assert not native.encode("q4_0", W, found)


@pytest.mark.parametrize("n", [1, 63, 64, 200, 256, 577])
def test_int8_rotated_over_the_whole_range(n):
    rng = np.random.default_rng(n)
    sizes = np.geomspace(1e-46, 3e37, 400)[:, None]
    ties, largest = rng.integers(-254, 255, (50, n)) / 2, rng.choice([-1, 1], (9, n)) * 2.0**127
    W = np.concatenate([rng.standard_normal((400, n)) * sizes, ties, largest]).astype("f4")
    with np.errstate(all="ignore"):
        wanted = FORMATS["int8_rotated"].encode(NUMPY.library, W)
        decoded = FORMATS["int8_rotated"].decode(NUMPY.library, n, **wanted)
    found = {name: np.empty(part.shape, part.dtype) for name, part in wanted.items()}
    assert native.encode("int8_rotated", W, found["values"], found["scales"])
    frozen = Linear(np.asfortranarray(W)).freeze("int8_rotated")
    for name, part in wanted.items():
        np.testing.assert_array_equal(found[name], part)
        np.testing.assert_array_equal(frozen.__getstate__()[name], part)
    np.testing.assert_array_equal(frozen.thaw().weight, decoded)
    assert np.isfinite(decoded).all()
    for unfit in np.nan, np.inf, -1.8e38:
        W[-1, -1] = unfit
        assert not native.encode("int8_rotated", W, found["values"], found["scales"])


def test_bfloat16_over_the_whole_range():
    name, upper = "bfloat16", np.arange(1 << 16, dtype=np.uint32) << 16
    W = (upper[:, None] + np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32)
    overflows = np.uint32(0x7F7F8000).view(np.float32)
    W = np.where(np.abs(W) < overflows, W, 0).reshape(-1, 96)
    wanted = FORMATS["bfloat16"].encode(NUMPY.library, W)["values"]
    found = np.empty(W.shape, np.uint16)
    assert native.encode(name, W, found)
    assert found.tobytes() == wanted.tobytes()
    for unfit in np.nan, np.inf, -overflows:
        W[-1, -1] = unfit
        assert not native.encode(name, W, found)


def test_float64_is_rounded_to_bfloat16_once():
    just_above_a_tie = np.full((1, 1), 1 + 2.0**-8 + 2.0**-40)
    assert Linear(just_above_a_tie).freeze("bfloat16").thaw().weight == 1 + 2.0**-7


@pytest.mark.parametrize("storage", [None, "float16", "bfloat16", "int8", "int4", "int8_rotated"])
def test_freezing_gives_the_same_bytes_on_any_number_of_threads(storage):
    layer = Linear(np.random.default_rng(0).standard_normal((1003, 1100), np.float32))
    pickles = set()
    for threads in 1, 2, 7:
        with threadpool_limits(threads):
            pickles.add(pickle.dumps(layer.freeze(storage)))
    assert len(pickles) == 1


@pytest.mark.parametrize("row", [0, 511, 999])
def test_any_thread_can_refuse_a_weight(row):
    W = np.ones((1000, 256), np.float32)
    W[row, 7] = np.nan
    with threadpool_limits(4):
        assert not native.encode("int8", W, np.empty(W.shape, "i1"), np.empty((1000, 8), "f4"))


@pytest.mark.parametrize("size", [0, 100, (5 << 20) + 1])
def test_clearing_keeps_within_its_buffer(size):
    memory = np.ones(size + 192, np.uint8)
    start = 64 + -memory.ctypes.data % 64
    with threadpool_limits(3):
        native.clear(memory[start:][:size])
    assert not memory[start:][:size].any()
    assert memory.sum() == 192


def test_the_other_formats_have_no_encoder():
    names = [name for name in native.FORMATS if native.can_encode(name)]
    assert names == ["bfloat16", "int8", "q4_0", "int8_rotated"]
    with pytest.raises(ValueError, match="no encoder"):
        native.encode("affine8", np.ones((1, 32), "f4"), np.empty((1, 32), "i1"))


@pytest.mark.parametrize(
    ("w_shape", "values", "scales"),
    [((3, 40), (2, 40), (2, 2)), ((3, 40), (3, 39), (3, 2)), ((3, 40), (3, 40), (3, 1))],
)
def test_parts_of_the_wrong_size(w_shape, values, scales):
    with pytest.raises(ValueError, match="cannot take"):
        native.encode(
            "int8", np.ones(w_shape, "f4"), np.empty(values, "i1"), np.empty(scales, "f4")
        )
