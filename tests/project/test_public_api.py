"""The names and signatures that users depend on."""

import importlib.metadata
import inspect
from typing import get_args

import pytest
import reference

import xplinear
from xplinear._standard.activations import ACTIVATIONS
from xplinear._standard.formats import FORMATS

LINEAR = "(X, W, b=None, *, activation=None, layout='out_in')"
INDEXED = "(X, W, index, b=None, *, activation=None, layout='out_in')"
EINLINEAR = "(spec, X, W, b=None, *, activation=None)"
ATTENTION = (
    "(Q, K, V, *, mask=None, bias=None, causal=False, scale=None, grouped=False, window=None, "
    "softcap=None, sinks=None, quantize_inputs=False)"
)
FUNCTIONS = {
    "linear": LINEAR,
    "linear_vjp": LINEAR,
    "explain": LINEAR,
    "einlinear": EINLINEAR,
    "einlinear_vjp": EINLINEAR,
    "indexed_linear": INDEXED,
    "indexed_linear_vjp": INDEXED,
    "attention": ATTENTION,
    "attention_vjp": ATTENTION,
}
LAYER = xplinear.Linear([[1.0]])


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_package_exports_only_these_names():
    others = {"Linear", "FrozenLinear", "Activation", "Layout", "Storage"}
    assert public(xplinear) == set(xplinear.__all__) == {*FUNCTIONS, *others}


def test_the_aliases_list_the_valid_values():
    assert get_args(xplinear.Activation) == tuple(ACTIVATIONS) == reference.ACTIVATIONS
    assert (None, *get_args(xplinear.Storage)) == tuple(FORMATS)
    assert get_args(xplinear.Layout) == ("out_in", "in_out")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    assert signature(getattr(xplinear, name)) == FUNCTIONS[name]


def test_linear_layers():
    assert signature(xplinear.Linear) == "(W, b=None, *, activation=None, layout='out_in')"
    methods = {
        "init": "(in_features, out_features, *, bias=True, activation=None, like=None, rng=None)",
        "from_state_dict": "(tensors, prefix='', *, activation=None, layout='out_in')",
        "state_dict": "(prefix='', *, layout='out_in')",
        "freeze": "(storage=None, *, quantize_inputs=False)",
        "vjp": "(X)",
        "explain": "(X)",
    }
    assert {name: signature(getattr(LAYER, name)) for name in methods} == methods
    assert signature(LAYER) == "(X)"
    properties = {"weight", "bias", "in_features", "out_features", "activation"}
    assert public(LAYER) == {*methods, *properties}


def test_frozen_layers():
    frozen = LAYER.freeze()
    options = "*, activation=None, quantize_inputs=False)"
    grouped = options.replace(")", ", group_size=None)")
    methods = {
        "from_gguf": f"(data, kind, b=None, {options}",
        "from_quantized": f"(levels, scales, offsets=None, b=None, {grouped}",
        "from_state_dict": f"(tensors, prefix='', {options}",
        "from_checkpoint": f"(tensors, prefix, config, {options}",
        "from_matmul_nbits": (
            "(B, scales, zeros=None, b=None, *, K, N, block_size, bits=4, activation=None, "
            "quantize_inputs=False)"
        ),
        "state_dict": "(prefix='')",
        "rows": "(indices)",
        "vjp": "(X)",
        "explain": "(X)",
        "thaw": "()",
    }
    assert {name: signature(getattr(frozen, name)) for name in methods} == methods
    assert signature(frozen) == "(X)"
    properties = {"in_features", "out_features", "activation", "storage", "nbytes"}
    assert public(frozen) == {*methods, *properties, "quantize_inputs"}


def test_pullbacks():
    one = [[1.0]]
    for _, pullback in (
        LAYER.vjp(one),
        xplinear.linear_vjp(one, one),
        xplinear.einlinear_vjp("bn,mn->bm", one, one),
        xplinear.indexed_linear_vjp(one, [one], [0]),
        xplinear.attention_vjp(one, one, one),
    ):
        assert signature(pullback) == "(dY, *, wrt=None)"


def test_the_installed_version_is_the_packages():
    assert importlib.metadata.version("xplinear") == xplinear.__version__
