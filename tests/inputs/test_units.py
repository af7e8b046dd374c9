"""Masks and units do not vanish silently, however the array that has them is wrapped."""

import pickle

import astropy.units
import numpy as np
import pandas as pd
import pint
import pytest
import quantities
import unyt
import xarray as xr
from astropy.utils.masked import Masked

from xplinear import FrozenLinear, Linear, attention, einlinear, linear

ONE = np.ones((1, 1))


class Wrapper:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.fixture(scope="module", params=["pint", "astropy", "unyt", "quantities"])
def u(request):
    others = {"astropy": astropy.units, "unyt": unyt, "quantities": quantities}
    return others.get(request.param) or pint.UnitRegistry()


def test_unlike_units_are_not_added(u):
    X = 2 * ONE * u.km
    for b in (500 * u.m, np.array([500.0]) * u.m, [500 * u.m]):
        with pytest.raises(ValueError, match=r"unit (km|kilometer) and b has (m|meter)\b"):
            linear(X, ONE, b)
    with pytest.raises(ValueError, match="added as they are"):
        einlinear("bn,mn->bm", [X[0]], ONE, 500 * u.m)
    with pytest.raises(ValueError, match="X holds quantities in"):
        linear([0, 2 * u.km, 500 * u.m], [1, 1, 1])


@pytest.mark.filterwarnings("ignore:.*is a quantity in")
@pytest.mark.parametrize(
    "form",
    [
        lambda layer: layer,
        lambda layer: layer.freeze(),
        lambda layer: layer.freeze().thaw(),
        lambda layer: pickle.loads(pickle.dumps(layer.freeze())),
        lambda layer: FrozenLinear.from_state_dict(layer.freeze().state_dict()),
    ],
)
def test_a_layer_remembers_the_unit_of_its_bias(u, form):
    assigned = Linear(ONE)
    assigned.bias = ONE[0] * u.m
    for made in (Linear(ONE, ONE[0] * u.m), assigned, Linear(ONE / u.s, ONE[0] * u.m / u.s)):
        layer = form(made)
        assert layer(2 * ONE * u.m).item() == 3
        for X in (2 * ONE * u.km, [[2 * u.km]]):
            with pytest.raises(ValueError, match="added as they are"):
                layer(X)
    assert form(assigned)(2 * ONE).item() == 3
    assigned.bias = None
    assert form(assigned)(2 * ONE * u.km).item() == 2
    with pytest.raises(ValueError, match="added as they are"):
        form(Linear(ONE * u.km, ONE[0] * u.m))(2 * ONE)


def test_units_that_agree_are_dropped_with_a_warning(u):
    with pytest.warns(UserWarning, match="is a quantity in"):
        Y = linear(2 * ONE * u.m, ONE / u.s, 3 * u.m / u.s)
    assert (type(Y), Y.item()) == (np.ndarray, 5)
    X = 2 * ONE * u.km
    for call in (
        lambda: linear([[X[0, 0]]], ONE),
        lambda: attention(ONE, ONE, X),
        lambda: Linear(X)(ONE),
        lambda: Linear(ONE).freeze()(X),
    ):
        with pytest.warns(UserWarning, match="quantity in (km|kilometer).*to_value"):
            assert call().item() == 2


@pytest.mark.parametrize("wrap", [Wrapper, xr.DataArray])
def test_a_wrapped_quantity(wrap):
    with pytest.raises(ValueError, match="added as they are"):
        linear(wrap(ONE * astropy.units.km), ONE, 500 * astropy.units.m)


def test_what_only_looks_like_a_unit_is_left_alone():
    for X in (
        ONE * astropy.units.one,
        pd.DataFrame({"units": [1.0]}),
        xr.DataArray(ONE, attrs={"units": "km"}),
    ):
        assert linear(X, ONE).item() == 1


def test_a_mask_behind_an_array_like_is_refused_if_it_hides_something():
    hiding = np.ma.array([1.0, 99.0], mask=[False, True])
    for X in (Wrapper(hiding), [Wrapper(hiding)], [1.0, np.ma.masked], Masked([1, 9], [0, 1])):
        with pytest.raises(TypeError, match=r"masked array.*filled"):
            linear(X, [1, 1])
    assert linear(Wrapper(np.ma.array([1.0, 2.0], mask=False)), [1, 1]) == 3


@pytest.mark.filterwarnings("ignore:.*is a quantity")
def test_imported_layers_keep_the_unit_of_their_bias(u):
    b, packed = np.ones(1) * u.m, np.full((1, 1, 8), 0x99, "uint8")
    for layer in (
        FrozenLinear.from_gguf(np.float32(ONE), "F32", b),
        FrozenLinear.from_matmul_nbits(packed, np.float32([1]), None, b, K=1, N=1, block_size=16),
    ):
        assert layer(2 * ONE * u.m) == 3
        with pytest.raises(ValueError, match="added as they are"):
            layer(2 * ONE * u.km)


def test_scales_and_offsets_need_one_unit(u):
    with pytest.raises(ValueError, match="added as they are"):
        FrozenLinear.from_quantized([[1]], np.ones(1) * u.km, np.ones(1) * u.m)
