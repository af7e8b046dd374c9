"""Frozen layers' state dicts, through files of the `safetensors` package."""

import importlib

import numpy as np
import pytest
import safetensors.numpy
from storages import EVERY, layer_of, weights_of

from xplinear import FrozenLinear


@pytest.mark.only("numpy", "torch")
def test_one_file_holds_every_storage_and_loads_in_numpy_too(xp, tmp_path):
    files, path = importlib.import_module(f"safetensors.{xp.name}"), tmp_path / "model.safetensors"
    layers = {f"{name}.": layer_of(xp.asarray, name, b=np.ones(19, "float32")) for name in EVERY}
    tensors = {}
    for prefix, layer in layers.items():
        tensors |= layer.state_dict(prefix)
    files.save_file(tensors, path)
    for loaded in (files.load_file(path), safetensors.numpy.load_file(path)):
        for prefix, layer in layers.items():
            twin = FrozenLinear.from_state_dict(loaded, prefix)
            assert repr(twin) == repr(layer)
            np.testing.assert_array_equal(np.asarray(twin.thaw().weight), weights_of(xp, layer))
