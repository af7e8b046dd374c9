"""What a user's `mypy --strict` sees: their own array type comes back. Checked, never run."""

from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray

import xplinear
import xplinear.torch
from xplinear import Activation, FrozenLinear, Layout, Linear, Storage


def on_numpy(X: NDArray[np.float32], W: NDArray[np.float32], layer: Linear) -> None:
    assert_type(xplinear.linear(X, W, 1.0, activation="gelu"), NDArray[np.float32])
    assert_type(xplinear.einlinear("bn,mn->bm", X, W), NDArray[np.float32])
    assert_type(xplinear.attention(X, W, W, causal="lower_right"), NDArray[np.float32])
    assert_type(layer(X), NDArray[np.float32])
    assert_type(layer.freeze("int8")(X), NDArray[np.float32])
    assert_type(layer.vjp(X)[0], NDArray[np.float32])
    assert_type(xplinear.einlinear_vjp("bn,mn->bm", X, W)[0], NDArray[np.float32])
    assert_type(xplinear.attention_vjp(X, W, W)[0], NDArray[np.float32])
    Y, pullback = xplinear.linear_vjp(X, W, layout="in_out")
    assert_type(Y, NDArray[np.float32])
    assert_type(pullback(Y, wrt=("W", "b")), tuple[Any, ...])


def on_torch(X: torch.Tensor, W: torch.nn.Parameter, layer: Linear) -> None:
    assert_type(xplinear.linear(X, W), torch.Tensor)
    assert_type(xplinear.einlinear("bn,mn->bm", X, W), torch.Tensor)
    assert_type(xplinear.attention(X, X, X), torch.Tensor)
    assert_type(layer(X), torch.Tensor)
    assert_type(layer.freeze()(X), torch.Tensor)
    assert_type(xplinear.indexed_linear(X, W, [0, 1]), torch.Tensor)


def on_a_model(model: torch.nn.Module) -> None:
    print(xplinear.torch.freeze(model, "int4", quantize_inputs=True, skip="lm_head"))
    assert_type(xplinear.torch.quantize(model), torch.nn.Module)
    assert_type(xplinear.torch.compare(model, lambda each: each(1))["int4"].error, float)
    xplinear.torch.freeze(model, "int3")  # type: ignore[arg-type]


def a_list_does_not_come_back_as_a_list(X: list[float], W: NDArray[np.float32]) -> None:
    assert_type(xplinear.linear(X, W), Any)
    assert_type(Linear(W)(X), Any)


def integers_do_not_come_back_as_integers(
    X: NDArray[np.int64], flags: NDArray[np.bool], W: NDArray[np.float64]
) -> None:
    assert_type(Linear(W)(X), Any)
    assert_type(Linear(W).freeze()(flags), Any)
    assert_type(xplinear.linear(X, W), Any)
    assert_type(xplinear.einlinear("bn,mn->bm", X, W), Any)
    assert_type(xplinear.indexed_linear(X, W, [0]), Any)
    assert_type(xplinear.attention(X, X, X), Any)
    assert_type(xplinear.linear_vjp(X, W)[0], Any)


def layers() -> None:
    layer = assert_type(Linear.init(3, 5, rng=np.random.default_rng()), Linear)
    frozen = assert_type(layer.freeze(), FrozenLinear)
    assert_type(frozen.thaw(), Linear)
    assert_type(frozen.nbytes, int)


def options(
    W: NDArray[np.float32], activation: Activation, layout: Layout, storage: Storage
) -> None:
    assert_type(Linear(W, activation=activation, layout=layout).freeze(storage), FrozenLinear)


def mistakes(X: NDArray[np.float32], layer: Linear) -> None:
    """Strict mypy reports an ignore that is not needed, so each of these lines is an error."""
    xplinear.linear(X, X, activation="swish")  # type: ignore[call-overload]
    xplinear.attention(X, X, X, causal="lower")  # type: ignore[call-overload]
    layer.freeze("int3")  # type: ignore[arg-type]
    layer.in_features = 3  # type: ignore[misc]
