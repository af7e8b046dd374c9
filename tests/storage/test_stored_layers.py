"""Layers pickled by earlier releases keep loading. `stored/write.py` made the files."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

from xplinear import FrozenLinear, Linear
from xplinear._storage.pickles import FORMAT

STORED = Path(__file__).parents[1] / "stored"
pickles = pytest.mark.parametrize(
    "path", sorted(STORED.glob("*/*.pickle")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)


@pickles
def test_a_stored_layer_gives_its_stored_result(path):
    record = pickle.loads(path.read_bytes())
    assert repr(record["layer"]) == record["repr"]
    Y = record["layer"](np.float32(record["X"]))
    assert Y.dtype == "float32"
    np.testing.assert_allclose(Y, record["Y"], atol=1e-5)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.npz")), ids=lambda path: path.stem)
def test_a_stored_state_dict_gives_its_stored_result(path):
    record = pickle.loads(path.with_suffix(".pickle").read_bytes())
    with np.load(path) as tensors:
        is_old = path.parent.name < "format4"  # and so holds no activation
        options = {"activation": record["layer"].activation} if is_old else {}
        layer = FrozenLinear.from_state_dict(tensors, **options)
    assert repr(layer) == record["repr"]
    np.testing.assert_allclose(layer(np.float32(record["X"])), record["Y"], atol=1e-5)


def test_every_format_has_its_pickles():
    kinds = {"linear", "frozen", "frozen_float16", "frozen_bfloat16", "frozen_int8"}
    for number in range(1, FORMAT + 1):
        assert kinds <= {path.stem for path in STORED.glob(f"format{number}/*.pickle")}


@pytest.mark.parametrize("layer", [Linear.init(2, 3), Linear.init(2, 3).freeze("int8")], ids=repr)
def test_pickles_name_no_private_module_and_later_formats_are_refused(layer):
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(layer)) if type(word) is str}
    assert {word for word in words if "xplinear" in word} == {"xplinear"}
    state = layer.__getstate__() | {"format": FORMAT + 1}
    with pytest.raises(ValueError, match="Upgrade xplinear"):
        object.__new__(type(layer)).__setstate__(state)
