"""`einlinear` and `einlinear_vjp`."""

import functools
import tracemalloc

import layer_reference
import numpy as np
import pytest
from layer_reference import EAGER, WITH_HALVES, assert_gradients, finite_differences
from reference import ACTIVATIONS, assert_close, assert_linear, random

from xplinear import einlinear, einlinear_vjp, linear
from xplinear._core.settings import PORTABLE
from xplinear._plan.einsum.plan import plan_einlinear

# (spec, X's shape, W's, b's)
PAPERS = [
    ("bld,hkd->bhlk", (2, 3, 4), (2, 5, 4), (2, 5)),
    ("bhlk,hkd->bld", (2, 2, 3, 5), (2, 5, 4), (4,)),
    ("bhld,bhsd->bhls", (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5)),
    ("n,n->", (4,), (4,), ()),
]
CORNERS = [
    ("...n,nm->...m", (2, 3, 4), (4, 5), (5,)),
    ("b n , m n -> m b", (3, 4), (3, 4), (3,)),
    ("bd,hdk->kbh", (3, 4), (2, 4, 2), (2, 2)),
    ("ben,emn->mbe", (3, 2, 4), (2, 5, 4), (5, 2)),
    ("ben,emn->bem", (3, 1, 4), (2, 5, 4), (2, 5)),
    ("ben,emn->bem", (3, 2, 4), (1, 5, 4), (1, 5)),
    ("...n,...mn->...m", (3, 2, 4), (2, 5, 4), None),
    ("bd,d->bd", (3, 4), (4,), (4,)),
    ("i,j->ij", (3,), (4,), (1,)),
    (",m->m", (), (4,), (4,)),
    ("αβ,γβ->αγ", (3, 4), (5, 4), (5,)),
    ("ben,emn->bem", (0, 2, 4), (2, 5, 4), (2, 5)),
    ("ben,emn->bem", (3, 2, 0), (2, 5, 0), (2, 5)),
    ("ben,emn->bem", (3, 0, 4), (0, 5, 4), (0, 5)),
    ("bhk,hkd->bd", (3, 2, 0), (2, 0, 4), (4,)),
]
cases = pytest.mark.parametrize(
    ("spec", "x", "w", "b"),
    PAPERS + [pytest.param(*case, marks=pytest.mark.only(*EAGER, "dask")) for case in CORNERS],
)


def operands(x, w, b):
    return random(x), random(w, seed=1), None if b is None else random(b, seed=2)


def expected_of(spec, **options):
    latin = spec.translate(str.maketrans("αβγ", "abc"))
    return functools.partial(layer_reference.einlinear, latin, **options)


@cases
def test_values_and_gradients(xp, spec, x, w, b):
    arrays = operands(x, w, b)
    given = [xp.asarray(array) for array in arrays]
    expected = expected_of(spec)(*arrays)
    for _ in range(2):  # planned, then cached
        assert_close(xp, einlinear(spec, *given), expected, "float32", roundings=8)
    Y, pullback = einlinear_vjp(spec, *given)
    assert_close(xp, Y, expected, "float32", roundings=8)
    dY = random(expected.shape, seed=3)
    slopes = finite_differences(expected_of(spec), arrays, dY)
    assert_gradients(xp, pullback(xp.asarray(dY)), slopes)


@pytest.mark.only(*EAGER)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("case", [PAPERS[0], CORNERS[3], PAPERS[3]], ids=lambda case: case[0])
def test_activations(xp, case, activation):
    spec, arrays = case[0], operands(*case[1:])
    given, function = [xp.asarray(a) for a in arrays], expected_of(spec, activation=activation)
    expected = function(*arrays)
    Y, pullback = einlinear_vjp(spec, *given, activation=activation)
    for result in (Y, einlinear(spec, *given, activation=activation)):
        assert_close(xp, result, expected, "float32", bound=1e-6 * max(np.linalg.norm(expected), 1))
    dY = random(expected.shape, seed=3)
    assert_gradients(xp, pullback(xp.asarray(dY)), finite_differences(function, arrays, dY))


@pytest.mark.only(*EAGER, "dask")
@pytest.mark.parametrize("case", [PAPERS[0], PAPERS[2]], ids=lambda case: case[0])
def test_the_dtype_table(xp, case):
    spec, x, w, _ = case
    table = [("int16", "float32", 0.5, "float32"), ("complex64", "float32", 2, "complex64")]
    table += [("float16", "float16", np.float64(0.5), "float16")]
    table += [("bfloat16", "float16", None, "float32")]
    table += [("int8", "int8", 200, xp.default_integer)] if xp.multiplies_integers else []
    for x_dtype, w_dtype, b, dtype in table:
        if x_dtype in xp.dtypes:
            X, W = random(x, x_dtype), random(w, w_dtype)
            result = einlinear(spec, xp.asarray(X), xp.asarray(W), b)
            assert_close(xp, result, expected_of(spec)(X, W, b), dtype)


@pytest.mark.only(*WITH_HALVES)
def test_a_batched_half_product_sums_in_float32(xp):
    ones = xp.asarray(np.ones((2, 1, 3000)), "float16")
    assert_close(xp, einlinear("ebn,emn->ebm", ones, ones), np.full((2, 1, 1), 3000), "float16")


def test_a_plain_spec_gives_linears_own_bits(xp):
    X, W, b = (xp.asarray(array) for array in operands((3, 40), (5, 40), (5,)))
    expected = xp.to_numpy(linear(X, W, b, activation="relu"))
    np.testing.assert_array_equal(
        xp.to_numpy(einlinear("bn,mn->bm", X, W, b, activation="relu")), expected
    )


@pytest.mark.only("numpy")
@pytest.mark.parametrize("spec", ["bd,hkd->bhk", "bd,dhk->bkh", "bdk,kdh->bh", "hk,hkd->hd"])
def test_weights_are_viewed_and_not_copied(xp, spec):
    W = random((64, 64, 64))
    X = random([1 if label == "b" else 64 for label in spec.partition(",")[0]])
    tracemalloc.start()
    einlinear(spec, X, W)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < W.nbytes / 4


@pytest.mark.parametrize(
    ("spec", "position", "words"),
    [
        ("bb,mb->m", 1, "'b' is repeated in X"),
        ("bn,nn->b", 4, "'n' is repeated in W"),
        ("bn,mn->bmb", 9, "'b' is repeated in the output"),
        ("bn,mk->bm", 1, "'n' is only in X"),
        ("bn,mn->b", 3, "'m' is only in W"),
        ("bn,mn->bmz", 9, "'z' of the output"),
        ("bn,mn", 5, "explicit output"),
        ("", 0, "W's indices"),
        ("bn->b", 2, "two operands"),
        ("bn,mn,m->bm", 5, "two operands"),
        ("bn,mn->b->m", 8, "out of place"),
        ("b1,m1->bm", 1, "'1' is not an index"),
        ("..n,mn->..m", 0, "'.' is not an index"),
        ("...n...,mn->...m", 4, "repeated in X"),
        ("...n,mn->m", 0, "missing from the output"),
        ("bln,mn->blm", 0, "X has shape (3, 4)"),
        ("bn,n->b", 3, "W has shape (5, 4)"),
        ("bn,nm->bm", 1, "'n' has length 4 in X, of shape (3, 4), but 5 in W, of shape (5, 4)"),
        ("...n,...n->...", 0, "under '...' has length 3 in X"),
    ],
)
def test_a_bad_spec_is_pointed_at(spec, position, words):
    with pytest.raises(ValueError, match=r"\^$") as refusal:
        einlinear(spec, random((3, 4)), random((5, 4)))
    problem, shown, caret = str(refusal.value).split("\n")
    assert words in problem
    assert (shown, caret) == (f"    {spec}", f"    {' ' * position}^")


def test_other_refusals(xp):
    X, W, b = (xp.asarray(array) for array in operands((2, 3, 4), (2, 5, 4), (5, 2)))
    with pytest.raises(ValueError, match=r"\(5, 2\).*\(2, 5\).*\(h, k\)"):
        einlinear("bld,hkd->bhlk", X, W, b)
    with pytest.raises(ValueError, match="'d' has length 4 in X"):
        einlinear("bld,hkd->bhlk", X, W[:, :, :1])  # a summed index never broadcasts
    with pytest.raises(TypeError, match=r"einlinear\(spec, X, W, b\)"):
        einlinear(X, W, "bld,hkd->bhlk")
    with pytest.raises(ValueError, match='"relu"'):
        einlinear("bld,hkd->bhlk", X, W, activation=["relu"])
    complex_X = xp.asarray(random((2, 3, 4), "complex64"))
    with pytest.raises(TypeError, match="complex"):
        einlinear("bld,hkd->bhlk", complex_X, W, activation="relu")
    with pytest.raises(TypeError, match="complex"):
        einlinear_vjp("bld,hkd->bhlk", complex_X, W)


def test_the_pullback_takes_dy_in_the_outputs_order(xp):
    X, W, dY = operands((3, 4), (5, 4), (5, 3))
    _, pullback = einlinear_vjp("bn,mn->mb", xp.asarray(X), xp.asarray(W))
    dX, dW, db = pullback(xp.asarray(dY), wrt=("W", "b"))
    assert (dX, db) == (None, None)
    assert_linear(xp, dW, dY, X.T)
    with pytest.raises(ValueError, match=r"\(3, 5\).*\(5, 3\)"):
        pullback(xp.asarray(dY.T))


# (spec, X's shape, W's, b's): elementwise, tiny matrices, and sums across the last axis.
HARDLY_PRODUCTS = [
    ("bld,d->bld", (2, 3, 40), (40,), (40,)),
    ("bld,bl->dlb", (6, 7, 3), (6, 7), (7, 6)),
    ("βj,βj->jβ", (1, 40), (5, 40), (40, 5)),
    ("bi,bj->bij", (40, 2), (40, 3), (40, 3)),
    ("bij,bj->bi", (40, 3, 3), (40, 3), (40,)),
    ("bj,bji->ib", (40, 3), (40, 3, 2), (2, 40)),
    ("jkb,kjb->b", (17, 16, 2), (16, 17, 2), ()),
    ("bchw,oc->bohw", (2, 3, 4, 5), (2, 3), (2,)),
]


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize(("spec", "x", "w", "b"), HARDLY_PRODUCTS)
def test_calls_that_are_hardly_matrix_products(xp, spec, x, w, b):
    arrays = operands(x, w, b)
    given = [xp.asarray(array) for array in arrays]
    assert PORTABLE or plan_einlinear(spec, *given, None)[0].direct is not None
    expected = expected_of(spec, activation="tanh")(*arrays)
    Y, pullback = einlinear_vjp(spec, *given, activation="tanh")
    for found in (Y, einlinear(spec, *given, activation="tanh")):
        assert_close(xp, found, expected, "float32", roundings=8)
    dY = random(expected.shape, seed=3)
    slopes = finite_differences(expected_of(spec, activation="tanh"), arrays, dY)
    assert_gradients(xp, pullback(xp.asarray(dY)), slopes)
    halves = [array.astype(np.float16) for array in arrays[:2]]
    Y = einlinear(spec, *map(xp.asarray, halves), 2)
    assert_close(xp, Y, expected_of(spec)(*halves, None) + 2, "float16", roundings=1)
    whole = [(array * 50).astype(np.int8) for array in arrays]
    Y = xp.to_numpy(einlinear(spec, *map(xp.asarray, whole)))
    np.testing.assert_array_equal(Y, expected_of(spec)(*whole).astype(np.int64), strict=True)


@pytest.mark.only("numpy", "torch")
@pytest.mark.skipif(PORTABLE, reason="the definition has the error of the library's product")
def test_a_long_sum_across_the_last_axis_keeps_its_digits(xp):
    X = np.full((100_000, 2), 0.1, np.float32)
    Y = einlinear("jb,jb->b", xp.asarray(X), xp.asarray(X))
    assert_close(xp, Y, (X.astype(np.float64) ** 2).sum(0), "float32", roundings=64)
