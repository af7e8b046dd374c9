"""Write the pickles of the current format: `python tests/stored/write.py`, after a new format.

Those of earlier formats stay, and must keep loading.
"""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np

from xplinear import Linear
from xplinear._api.stored import FORMAT

folder = Path(__file__).parent / f"format{FORMAT}"
folder.mkdir()
rng = np.random.default_rng(0)
X, W, b = (rng.standard_normal(shape, "float32") for shape in [(2, 35), (3, 35), 3])
layer = Linear(W, b, activation="gelu")
layers = {
    "linear": layer,
    "linear_in_out": Linear(W.T.copy(), b[None], layout="in_out"),
    "frozen": layer.freeze(),
    "frozen_float16": layer.freeze("float16"),
    "frozen_bfloat16": layer.freeze("bfloat16"),
    "frozen_int8": layer.freeze("int8"),
    "frozen_int8_from_bfloat16": Linear(W.astype(ml_dtypes.bfloat16)).freeze("int8"),
}
for name, stored in layers.items():
    record = {"layer": stored, "repr": repr(stored), "X": X.tolist(), "Y": stored(X).tolist()}
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(record, protocol=4))
