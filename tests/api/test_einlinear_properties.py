"""`einlinear`, its parser included, against `numpy.einsum`."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_reference import EAGER
from reference import assert_close, random

from xplinear import einlinear, einlinear_vjp


def whole_numbers(shape, seed):
    """Small enough that every sum is exact, so results must be equal."""
    return random(shape, "int8", seed).astype("float32")


@st.composite
def calls(draw):
    """A valid spec, X, W and b, and the same spec with a letter for each axis under `...`."""
    roles = {label: draw(st.sampled_from(["xw", "xo", "wo", "xwo", ""])) for label in "abCde"}
    lengths = {label: draw(st.sampled_from([2, 3, 4, 2, 3, 1, 0])) for label in "abCdeyz"}
    hidden = {term: draw(st.sampled_from(["", "", "z", "yz"])) for term in "xw"}
    hidden["o"] = max(hidden.values(), key=len)
    written, spelled = [], []
    for term in "xwo":
        labels = [label for label in roles if term in roles[label]]
        labels += ["..."] if hidden[term] or draw(st.booleans()) else []
        written.append(draw(st.sampled_from(["", " "])).join(draw(st.permutations(labels))))
        spelled.append(written[-1].replace("...", hidden[term]).replace(" ", ""))
    x, w, output = spelled
    shared = [label for label in output if label in x and label in w]
    ones = {label: draw(st.sampled_from(["", "", "x", "w"])) for label in shared}

    def operand(term, labels, seed):
        return whole_numbers([1 if ones.get(k) == term else lengths[k] for k in labels], seed)

    b = operand("w", [label for label in output if label in w], 2)
    return "{},{}->{}".format(*written), operand("x", x, 0), operand("w", w, 1), b, spelled


@pytest.mark.only(*EAGER)
@settings(max_examples=120)
@given(calls())
def test_valid_specs(xp, call):
    spec, X, W, b, (_, w, output) = call
    placed = tuple(slice(None) if label in w else None for label in output)

    def exact(X, W, b):
        return np.einsum(spec, X, W) + b[placed]

    expected, operands = exact(X, W, b), [xp.asarray(array) for array in (X, W, b)]
    assert_close(xp, einlinear(spec, *operands), expected, "float32", bound=0)

    # The map is affine in each operand, so a whole step in any direction gives the exact slope.
    dY = whole_numbers(np.shape(expected), 3)
    gradients = einlinear_vjp(spec, *operands)[1](xp.asarray(dY))
    for position, gradient in enumerate(map(xp.to_numpy, gradients)):
        moved = [X, W, b]
        direction = random(moved[position].shape, "int8", 4).astype("float64")
        moved[position] = np.asarray(moved[position] + direction)
        assert gradient.shape == direction.shape
        assert np.sum(gradient * direction) == np.sum((exact(*moved) - expected) * dY)


def _is_stricter_than_einsum(spec):
    """Whether a spec that einsum takes repeats an index, sums one operand alone, or is implicit."""
    terms = re.split(",|->", re.sub("[ .]", "", spec))
    if "->" not in spec or any(len(set(term)) < len(term) for term in terms):
        return True
    x, w, output = map(set, terms)
    return bool((x ^ w) - output)


_TERMS = st.lists(st.sampled_from(["a", "b", "c", "..."]), max_size=3, unique=True).map("".join)


@settings(max_examples=400)
@given(
    terms=st.tuples(_TERMS, _TERMS, _TERMS),
    typo=st.sampled_from(["", "", "", " ", "a", ".", ",", "-", ">", "->", "1", "..."]),
    where=st.integers(0, 12),
    extra_axes=st.tuples(st.sampled_from([0, 0, 1]), st.sampled_from([0, 0, 1])),
)
def test_any_text_means_what_it_means_to_einsum_or_is_refused(terms, typo, where, extra_axes):
    spec = "{},{}->{}".format(*terms)
    spec = spec[:where] + typo + spec[where:]
    X, W = (
        whole_numbers([2] * (len(term.replace("...", "")) + extra), seed)
        for seed, (term, extra) in enumerate(zip(terms, extra_axes, strict=False))
    )
    try:
        expected = np.einsum(spec, X, W)
    except ValueError:
        expected = None
    if expected is None or _is_stricter_than_einsum(spec):
        with pytest.raises(ValueError, match=r"\^$"):
            einlinear(spec, X, W)
    else:
        np.testing.assert_array_equal(einlinear(spec, X, W), expected, strict=True)
