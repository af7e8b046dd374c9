"""Plans are cached, and no call may get a plan that was made for another."""

import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import assert_linear, random

from xplinear import attention, linear
from xplinear._plan import cache

CACHING = ("numpy", "torch", "torch-cuda", "cupy", "jax", "mlx", "strict")


def outcome(xp, operands, options):
    try:
        result = xp.to_numpy(linear(*operands, **options))
    except (TypeError, ValueError) as error:
        return repr(error)
    return result.dtype, result.shape, result.tolist()


@pytest.mark.only(*CACHING)
def test_calls_that_differ_in_one_respect_do_not_share_a_plan(xp):
    def variants(*shapes):
        arrays = [random(shape) for shape in shapes] + [random(shapes[0], "float64")]
        return [*map(xp.asarray, [*arrays, random(shapes[0], "int8")])]

    scalars = [None, 2, 2.5, 2j, True, np.float32(2), np.int8(2), "2"]
    likes = [[1, 2, 3], [[1.5, 2, 3]] * 3, np.ones(3, ">f4"), np.ma.ones(3)]
    calls = list(
        itertools.product(
            itertools.product(
                variants((3, 3), (3,)),
                variants((3, 3), (3, 2)),
                [*variants((3,), (3, 1), (3, 3)), *scalars, *likes],
            ),
            [{}, {"activation": "relu"}, {"layout": "in_out"}],
        )
    )
    fresh = []
    for call in calls:
        cache.PLANS.clear()
        fresh.append(outcome(xp, *call))
    for _ in range(2):
        assert [outcome(xp, *call) for call in calls] == fresh


@pytest.mark.only(*CACHING)
def test_a_plan_holds_no_values_and_no_strides(xp):
    X, W = random((6, 200)), random((200, 200))
    for weights, b in [(W, 1.0), (W.T, -2.0), (2 * W, 0.0)]:
        assert_linear(xp, linear(xp.asarray(X), xp.asarray(weights), b), X, weights, b)


def test_the_integer_route_looks_at_each_calls_magnitudes():
    for value in (3, 2**13 + 1, 2**30 + 1):
        assert linear(np.array([value]), np.array([value])) == value**2


@pytest.mark.only(*CACHING)
def test_a_repeated_call_is_not_planned_again(xp, monkeypatch):
    arrays = random((2, 3)), random((5, 3)), random(5)
    linear(*map(xp.asarray, arrays))
    monkeypatch.setattr("xplinear._plan.linear.plan.gather", None)
    assert_linear(xp, linear(*map(xp.asarray, arrays)), *arrays)


@pytest.mark.only(*CACHING)
def test_operands_are_not_kept_alive(xp):
    operands = [xp.asarray(random(shape)) for shape in ((2, 301), (301, 301), (301,))]
    linear(*operands)
    references = [weakref.ref(operand) for operand in operands]
    del operands
    assert [reference() for reference in references] == [None] * 3


def test_the_cache_is_bounded_and_safe_to_share(monkeypatch):
    monkeypatch.setattr("xplinear._core.plans._MOST_PLANS", 8)
    cache.PLANS.clear()

    def total(n):
        return float(linear(np.ones(n % 50), np.ones(n % 50)))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(500))) == [n % 50 for n in range(500)]
    assert len(cache.PLANS) <= 8 + 4


@pytest.mark.only(*CACHING)
def test_attention_calls_that_differ_in_one_respect_do_not_share_a_plan(xp):
    Q, V = xp.asarray(np.zeros((3, 2), "float32")), xp.asarray(np.eye(3, dtype="float32"))
    keep = xp.asarray([True, True, False])

    def first_row(**options):
        return xp.to_numpy(attention(Q, Q, V, **options))[0].round(2).tolist()

    for _ in range(2):
        assert first_row() == pytest.approx([0.33, 0.33, 0.33])
        assert first_row(causal=True) == [1, 0, 0]
        assert first_row(mask=keep) == first_row(mask=[True, True, False]) == [0.5, 0.5, 0]
        with pytest.raises(ValueError, match="causal"):
            first_row(causal=1)
        with pytest.raises(TypeError, match="bias"):
            first_row(bias=keep)
        with pytest.raises(ValueError, match="mask"):
            first_row(mask=keep[:2])


def test_attention_gives_the_same_after_any_other_calls(xp):
    """One plan serves every number of keys, so the calls are made to differ in little else."""
    if xp.name not in CACHING:
        pytest.skip("this backend plans every call")
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.standard_normal(shape).astype("float32")

    def attended(operands, options):
        try:
            return xp.to_numpy(attention(*operands, **options)).tolist()
        except (TypeError, ValueError) as error:
            return repr(error)

    calls = []
    for queries, causal, extra in itertools.product(
        (1, 3), (False, True, "lower_right", "upper_left"), ("mask", "bias", "softcap", "scale")
    ):
        for keys, values, seen in [
            *((n, n, n) for n in (5, 2, 3, 1, 0, 9)),
            (6, 5, 6),
            (6, 6, 5),
            (4, 4, 1),
        ]:
            operands = draw(4, queries, 2), draw(2, keys, 2), draw(2, values, 2)
            value = {"mask": xp.asarray(draw(seen) > -1), "bias": xp.asarray(draw(queries, seen))}
            options = {"causal": causal, "grouped": True, extra: value.get(extra, 1.0 + seen % 2)}
            calls.append(([xp.asarray(each) for each in operands], options))
    warm = [attended(*call) for call in calls]
    for call, found in zip(calls, warm, strict=True):
        cache.PLANS.clear()
        assert found == attended(*call)
    assert {type(found) for found in warm} == {list, str}
