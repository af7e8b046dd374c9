"""Write the pickles of the current format: `python tests/stored/write.py`, after a new format.

Some layers' state dicts go beside them. Those of earlier formats stay, and must keep loading.
A layer that needs nothing new is stamped with an earlier number than its folder's.
"""

import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

from xplinear import FrozenLinear, Linear
from xplinear._storage.pickles import FORMAT

sys.path.append(str(Path(__file__).parents[1] / "support"))
from storages import balanced, layer_of, reordered

folder = Path(__file__).parent / f"format{FORMAT}"
folder.mkdir()
rng = np.random.default_rng(0)
W, b = (rng.standard_normal(shape, "float32") for shape in [(3, 35), 3])
levels = rng.integers(0, 256, W.shape)
layer = Linear(W, b, activation="gelu")
layers = {
    "linear": layer,
    "linear_in_out": Linear(W.T.copy(), b[None], layout="in_out"),
    "frozen": layer.freeze(),
    "frozen_float16": layer.freeze("float16"),
    "frozen_bfloat16": layer.freeze("bfloat16"),
    "frozen_int8": layer.freeze("int8"),
    "frozen_int8_from_bfloat16": Linear(W.astype(ml_dtypes.bfloat16)).freeze("int8"),
    "frozen_int4": layer.freeze("int4"),
    "frozen_affine4": FrozenLinear.from_quantized(levels % 16 - 8, 0.125, b, b),
    "frozen_affine8": FrozenLinear.from_quantized(levels, b / 256),
}
for storage in ("f16", "bf16", "q4_k", "q8_0"):
    layers[f"frozen_{storage}"] = layer_of(np.asarray, storage, m=3, activation="tanh")
scales = rng.standard_normal((3, 2), "float32")
layers["frozen_short_group"] = FrozenLinear.from_quantized(
    levels % 16, scales / 16, b, group_size=32
)
# A whole run under one scale, and a short one whose last block is padded.
layers["frozen_int8_rotated"] = layer_of(np.asarray, "int8_rotated", 3, 330, b, activation="tanh")
layers["frozen_balanced"] = balanced(np.asarray, "int8_rotated", 9, 35, activation="relu")
layers["frozen_reordered"] = reordered(np.asarray, 8, 48)
with_state_dicts = ["bfloat16", "int4", "affine4", "q4_k", "short_group", "int8_rotated"]
with_state_dicts += ["balanced", "reordered"]
for name, stored in layers.items():
    X = rng.standard_normal((2, stored.in_features), "float32") / 4
    record = {"layer": stored, "repr": repr(stored), "X": X.tolist(), "Y": stored(X).tolist()}
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(record, protocol=4))
    if name.removeprefix("frozen_") in with_state_dicts:
        np.savez(folder / f"{name}.npz", **stored.state_dict())
