"""The kernel's paths at their edges, and the promises about its bits."""

import ctypes
import mmap
import sys

import ml_dtypes
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from xplinear import Linear, attention, explain, linear
from xplinear._kernel import native

FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16]
STORAGES = [None, "float16", "bfloat16", "int8"]
# (rows, n, m): around each tile, strip, panel, chain and block size.
SHAPES = [
    (1, 1, 1),
    (1, 1025, 67),
    (2, 17, 130),
    (3, 16500, 5),
    (7, 129, 63),
    (13, 1100, 200),
    (25, 255, 65),
    (49, 33, 17),
    (97, 640, 129),
    (1100, 40, 3),
    (1100, 900, 140),
    (5, 40, 4200),
    (150, 17000, 2),
    (50, 300, 4),
    (35, 16384, 70),
    (70, 9, 1),
    (51, 70, 1),
    (107, 5, 3),
    (99, 8300, 7),
]


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def whole_numbers(shape, dtype=np.float32):
    """Their products and sums are exact, so every path must give exactly the same result."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def before_guard_page(array):
    """A copy whose last byte is the last one before an inaccessible page."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access, previous = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(*guard, no_access, ctypes.byref(previous))
    else:
        assert ctypes.CDLL(None).mprotect(*guard, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize("w_dtype", FLOATS)
@pytest.mark.parametrize(("rows", "n", "m"), SHAPES)
def test_operands_that_end_at_a_guard_page(rows, n, m, w_dtype, layout):
    X, W, b = whole_numbers((rows, n)), whole_numbers((m, n), w_dtype), whole_numbers((m,), w_dtype)
    operands = [before_guard_page(a) for a in (X, W if layout == "out_in" else W.T, b)]
    assert explain(*operands, layout=layout).route == "kernel"
    wanted = X @ W.astype(np.float32).T + b.astype(np.float32)
    np.testing.assert_array_equal(linear(*operands, layout=layout), wanted, strict=True)


@pytest.mark.parametrize("x_dtype", [*FLOATS, np.float64])
@pytest.mark.parametrize("storage", STORAGES[:3])
@pytest.mark.parametrize(("rows", "n", "m"), SHAPES)
def test_frozen_layers_at_a_guard_page(rows, n, m, storage, x_dtype):
    X, W = whole_numbers((rows, n), x_dtype), whole_numbers((m, n))
    Y = Linear(W).freeze(storage)(before_guard_page(X))
    np.testing.assert_array_equal(Y, X.astype(np.float32) @ W.T)


@pytest.mark.parametrize("w_dtype", FLOATS)
def test_the_shapes_reach_every_path(w_dtype):
    paths = {"out_in": set(), "in_out": set(), "frozen": set()}
    for rows, n, m in SHAPES:
        X, W = np.ones((rows, n), np.float32), np.ones((m, n), w_dtype)
        for layout, weights in (("out_in", W), ("in_out", W.T.copy())):
            linear(X, weights, layout=layout)
            paths[layout].add(native.last_path())
        Linear(W).freeze()(X)
        paths["frozen"].add(native.last_path())
    assert paths["out_in"] - {"short"} == {"dot", "narrow", "staged"}
    assert paths["in_out"] >= {"in_place", "narrow", "staged"}
    assert paths["frozen"] - {"staged", "short"} == {"narrow", "streamed"}
    assert ("staged" in paths["frozen"]) == (w_dtype is not np.float32)


@pytest.mark.parametrize("path", ["short", "narrow", "dot", "in_place", "streamed", "staged"])
def test_a_forced_path_takes_a_shape_that_it_would_not_choose(path):
    rows, n, m = {"short": (4, 16, 64), "narrow": (2, 3, 3), "staged": (1, 99, 9)}.get(
        path, (300, 5, 70)
    )
    X, W = whole_numbers((rows, n)), whole_numbers((m, n))
    layer = Linear(np.asfortranarray(W) if path == "in_place" else W)
    layer = layer.freeze("float16") if path == "streamed" else layer
    try:
        native.force_path(path)
        Y = layer(X)
    finally:
        native.force_path(None)
    assert native.last_path() == path
    np.testing.assert_array_equal(Y, X @ W.T)
    with pytest.raises(ValueError, match="PATHS"):
        native.force_path("fastest")


@pytest.mark.parametrize("storage", [*STORAGES, "int4"])
@pytest.mark.parametrize(("n", "m"), [(1, 1), (5, 1), (64, 2), (300, 3), (8300, 3)])
def test_frozen_layers_with_few_outputs(n, m, storage):
    layer = Linear(normal((m, n)), normal((m,)), activation="silu").freeze(storage)
    X = normal((101, n))
    whole = layer(X)
    assert native.last_path() == ("short" if n <= 16 else "narrow")
    assert whole.tobytes() == layer.thaw().freeze()(X).tobytes()
    np.testing.assert_allclose(whole, layer.thaw()(X.astype(np.float64)), atol=1e-6 * n)
    for rows in (1, 2, 5, 49):
        assert layer(X[11 : 11 + rows]).tobytes() == whole[11 : 11 + rows].tobytes(), rows


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", range(1, 17))
def test_short_rows_at_a_guard_page(n, dtype):
    for rows, m in [(1, 64), (2, 67), (3, 130), (4, 9001)]:
        X, W, b = (whole_numbers(shape, dtype) for shape in [(rows, n), (m, n), (rows, m)])
        W[5] = np.nan  # must not reach its neighbours
        Y = linear(before_guard_page(X), before_guard_page(W), b)
        assert native.last_path() == "short"
        np.testing.assert_array_equal(Y, X @ W.T + b, strict=True)


@pytest.mark.parametrize("n", [1, 3, 8, 13])
def test_short_rows_of_x_beside_one_output(n):
    X, W, b = (
        whole_numbers((3, 70, n)),
        whole_numbers((1, 2 * n))[:, ::2],
        whole_numbers((3, 70, 1)),
    )
    for bias in (None, 2.0, b, b[0, 0]):
        Y = linear(before_guard_page(X), W, bias, activation="relu")
        assert native.last_path() == "short"
        np.testing.assert_array_equal(Y, np.maximum(X @ W.T + (0 if bias is None else bias), 0))


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_a_strided_vector_of_weights(rows):
    X, W = whole_numbers((rows, 9000)), whole_numbers((9000, 3))[:, 1]
    np.testing.assert_array_equal(linear(X, W), X @ W)
    assert native.last_path() == "narrow"


@pytest.mark.parametrize(("queries", "path"), [(1, "few_queries"), (70, "many_queries")])
def test_attention_at_a_guard_page(queries, path):
    Q, K, V = normal((2, queries, 19)), normal((2, 101, 19)), normal((2, 101, 21))
    mask, bias = normal((queries, 101)) > -1, normal((queries, 101), np.float16)
    guarded = [before_guard_page(a) for a in (Q, K, V, mask, bias)]
    np.testing.assert_array_equal(
        attention(*guarded[:3], mask=guarded[3], bias=guarded[4]),
        attention(Q, K, V, mask=mask, bias=bias),
    )
    assert native.last_path() == path


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize(("rows", "n", "m"), [*SHAPES, (13, 1100, 64), (4, 768, 1000)])
def test_bits_do_not_depend_on_threads(rows, n, m, layout):
    X, W, b = normal((rows, n)), normal((m, n) if layout == "out_in" else (n, m)), normal((m,))
    results = set()
    for threads in (1, 2, 3, 7, 2):
        with threadpool_limits(threads):
            results.add(linear(X, W, b, activation="gelu", layout=layout).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(("rows", "n", "m"), SHAPES)
def test_bits_do_not_depend_on_where_or_how_x_lies(rows, n, m):
    X, W = normal((rows, n)), normal((m, n))
    wanted = linear(X, W)
    shifted = np.empty(X.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(X.shape)
    shifted[...] = X
    for same in (shifted, np.asfortranarray(X), np.repeat(X, 2, axis=1)[:, ::2]):
        np.testing.assert_array_equal(linear(same, W), wanted)


@pytest.mark.parametrize("x_dtype", [np.float32, np.float16, np.float64])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("n", "m"), [(33, 5), (300, 70), (1700, 150), (9001, 20)])
def test_frozen_layers_are_batch_invariant(n, m, storage, x_dtype):
    layer = Linear(normal((m, n)), normal((m,)), activation="silu").freeze(storage)
    X = normal((260, n), x_dtype)
    whole = layer(X)
    for rows in (1, 2, 3, 5, 6, 7, 8, 9, 24, 25, 49, 193):
        assert layer(X[11 : 11 + rows]).tobytes() == whole[11 : 11 + rows].tobytes(), rows
    assert layer(X[40]).tobytes() == whole[40].tobytes()
    assert native.last_path() == ("staged" if x_dtype is np.float64 else "streamed")


@pytest.mark.parametrize("rows", [1, 60])
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_nan_stays_in_its_row_and_column(rows, layout):
    X, W = normal((rows + 1, 37)), normal((21, 37))
    X[0, -1], W[-1, 0] = np.nan, np.inf
    Y = linear(X, W if layout == "out_in" else W.T.copy(), layout=layout)
    assert np.isnan(Y[0]).all()
    assert np.isinf(Y[1:, -1]).all()
    assert np.isfinite(Y[1:, :-1]).all()


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_every_half_value_is_read_and_rounded_exactly(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)[:, None]
    with np.errstate(all="ignore"):
        wanted = (every.astype(np.float32) * np.float32(1.5)).astype(dtype)
    got = linear(every, np.full((1, 1), 1.5, dtype))
    np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32))


def test_offsets_beyond_two_to_the_31_elements():
    # Pages that are never touched take no memory.
    rows, stride = 5, (1 << 29) + 64
    options = {}
    if sys.platform != "win32":
        options["flags"] = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
    memory = np.frombuffer(mmap.mmap(-1, rows * stride * 2, **options), np.float16)
    far = memory.reshape(rows, stride)[:, :40]
    far[...] = near = whole_numbers((rows, 40), np.float16)
    other = whole_numbers((70, 40), np.float16)
    np.testing.assert_array_equal(linear(far, other), near @ other.T)
    np.testing.assert_array_equal(linear(other, far), other @ near.T)
    np.testing.assert_array_equal(linear(near.T, far, layout="in_out"), near.T @ near)
    np.testing.assert_array_equal(linear(near, near, far[:, :5]), near @ near.T + near[:, :5])


@pytest.mark.large
def test_a_result_of_more_than_two_to_the_31_elements():
    rows, m = (1 << 21) + 50, 1024
    X = (np.arange(rows) % 31).astype(np.float16)[:, None]
    W = (np.arange(m) % 17).astype(np.float16)[:, None]
    Y = linear(X, W)
    for part in (slice(0, 9), slice(None, None, 9973), slice(-60, None)):
        np.testing.assert_array_equal(Y[part], X[part] * W.T)


@pytest.mark.parametrize("way", ["out_in", "in_out", "frozen"])
@pytest.mark.parametrize(("rows", "m"), [(1, 64), (9, 2), (40, 20)])
def test_a_very_long_sum_of_positive_terms_stays_within_four_roundings(rows, m, way):
    rng = np.random.default_rng(1)
    X, W = rng.random((rows, 200_001), np.float32), rng.random((m, 200_001), np.float32)
    if way == "frozen":
        Y = Linear(W).freeze()(X)
    else:
        Y = linear(X, W if way == "out_in" else W.T.copy(), layout=way)
    wanted = X.astype(np.float64) @ W.astype(np.float64).T
    assert np.linalg.norm(Y - wanted) <= 4 * 2.0**-24 * np.linalg.norm(wanted)
