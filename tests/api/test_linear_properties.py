"""`linear` against the float64 reference, over generated shapes, dtypes, strides and options."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ACTIVATIONS, HALVES, assert_linear, random

from xplinear import explain, linear

# Around the vector widths and tile sizes, where edge handling changes.
LENGTHS = st.one_of(st.integers(0, 20), st.sampled_from([31, 32, 33, 63, 64, 65, 127, 129, 257]))
# JAX compiles each new shape, and Dask builds a graph for each call.
EXAMPLES = {"jax": 8, "dask": 40, "mlx": 40}


@st.composite
def arrays(draw, shape, dtype):
    """An array whose axes lie in any order in memory, each with a step of its own."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    seed = draw(st.integers(0, 3))
    memory = random([shape[axis] * abs(steps[axis]) for axis in order], dtype, seed)
    return memory.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]


@st.composite
def calls(draw, dtypes):
    leading = draw(st.one_of(st.tuples(LENGTHS), st.lists(st.integers(0, 4), max_size=3)))
    n, m = draw(LENGTHS), draw(LENGTHS)
    layout = draw(st.sampled_from(["out_in", "in_out"]))
    residual = (*(draw(st.sampled_from([length, 1])) for length in leading), m)
    matrix = (m, n) if layout == "out_in" else (n, m)
    forms = [(matrix, b) for b in ((m,), None, residual, residual[1:], (1, m), (), (1,))]
    w_shape, b_shape = draw(st.sampled_from([*forms, ((n,), None), ((n,), ())]))
    common = draw(st.sampled_from(dtypes))
    x, w, b = (draw(st.sampled_from([common] * len(dtypes) + list(dtypes))) for _ in range(3))
    operands = [draw(arrays((*leading, n), x)), draw(arrays(w_shape, w))]
    if b_shape is not None:
        operands.append(draw(arrays(b_shape, b)))
    is_complex = any(operand.dtype.kind == "c" for operand in operands)
    activation = None if is_complex else draw(st.sampled_from([None, None, *ACTIVATIONS]))
    return operands, {"activation": activation, "layout": layout}


def expected_dtype(xp, operands, activation):
    floating = {operand.dtype.name for operand in operands if operand.dtype.kind not in "biu"}
    if not floating:
        return xp.default_floating if activation else xp.default_integer
    if len(floating) == 1:
        return floating.pop()
    return np.result_type(*("float32" if name in HALVES else name for name in floating)).name


@pytest.mark.parametrize("kinds", ["real", "all"])
def test_generated_calls_match_the_reference(xp, kinds):
    reals = [name for name in ("float32", "float64", *HALVES) if name in xp.dtypes]

    @settings(max_examples=EXAMPLES.get(xp.name, 200))
    @given(calls(reals if kinds == "real" else xp.dtypes))
    def check(call):
        operands, options = call
        dtype = xp.result_dtype(expected_dtype(xp, operands, options["activation"]), operands)
        sent = [xp.asarray(operand) for operand in operands]
        if dtype == xp.default_integer and not xp.multiplies_integers:
            with pytest.raises(TypeError, match=dtype):
                linear(*sent, **options)
            return
        result, record = linear(*sent, **options), explain(*sent, **options)
        assert_linear(xp, result, *operands, dtype=dtype, **options)
        assert (record.shape, record.dtype) == (tuple(result.shape), result.dtype)

    check()


@given(st.integers(0, 31), st.integers(0, 26), LENGTHS, st.integers(0, 99))
def test_integers_of_any_magnitude_are_exact(x_bits, w_bits, n, seed):
    rng = np.random.default_rng(seed)
    X, W = (rng.integers(-(2**bits), 2**bits, (3, n), endpoint=True) for bits in (x_bits, w_bits))
    np.testing.assert_array_equal(linear(X, W), X @ W.T, strict=True)
