"""The ways to compute a case. Each takes the case, the library and the operands, does what a
program would do once, and returns the call that is timed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import formulas, machine
from .cases import Attention, Case, Einsum, Linear
from .formulas import Array
from .libraries import Library

Call = Callable[[], Any]


@dataclass(frozen=True)
class Contender:
    """One process. Two comparisons that name the same contender and case share its timings."""

    name: str
    prepare: Callable[..., Call]
    backend: str = "numpy"
    storage: str | None = None  # of frozen weights
    taller: int = 1  # takes this many times the case's rows
    repeats: int = 1  # returns the result this many times

    def variant(self, case: Case) -> Case:
        """The case as this contender computes it."""
        if not isinstance(case, Linear):
            return case
        case = case.taller(self.taller)
        return replace(case, activation=None, bias=False) if self.prepare is bare_product else case


def linear(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    from xplinear import linear

    activation: Any = case.activation
    if activation is None:
        return lambda: linear(X, W, b)
    return lambda: linear(X, W, b, activation=activation)


def frozen(
    case: Linear, library: Library, X: Array, W: Array, b: Array, storage: Any = None
) -> Call:
    import xplinear

    activation: Any = case.activation
    layer = xplinear.Linear(W, b, activation=activation).freeze(storage)
    return lambda: layer(X)


def plain(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    if case.activation is None:
        return lambda: X @ W.T + b
    return lambda: formulas.activate(library.xp, X @ W.T + b, case.activation)


def dot(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    xp, shape = library.xp, (*case.leading, case.m)

    def call() -> Array:
        Z = xp.dot(X.reshape(-1, case.n), W.T)
        Z += b
        return formulas.activate(xp, Z, case.activation).reshape(shape)

    return call


def bare_product(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    product = library.xp.mm if library.xp.__name__ == "torch" else library.xp.dot
    return lambda: product(X, W.T)


def copy(case: Case, library: Library, X: Array) -> Call:
    Y = library.xp.empty_like(X)
    copy_to = library.xp.Tensor.copy_ if library.xp.__name__ == "torch" else library.xp.copyto

    def call() -> Array:
        copy_to(Y, X)
        return Y

    return call


def careful_gelu_tanh(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    """One flat product, no power, and one temporary."""
    rows, shape = X.reshape(-1, case.n), (*case.leading, case.m)
    first, third = map(np.float32, [formulas.GELU_SCALE, formulas.GELU_SCALE * formulas.GELU_CUBIC])

    def call() -> Array:
        Z = rows @ W.T
        Z += b
        Y = Z * Z
        Y *= third
        Y += first
        Y *= Z
        np.tanh(Y, out=Y)
        Y += 1
        Y *= Z
        Y *= 0.5
        return Y.reshape(shape)

    return call


def _torch_layer(activation: str | None) -> Any:
    from torch.nn import functional as F

    return {
        None: F.linear,
        "relu": lambda X, W, b: F.linear(X, W, b).relu_(),
        "gelu_tanh": lambda X, W, b: F.gelu(F.linear(X, W, b), approximate="tanh"),
    }[activation]


@functools.lru_cache(maxsize=1)
def _compiled_torch_layer(case: Linear) -> Any:
    import torch

    torch.compiler.reset()  # or torch gives up after a few shapes
    return torch.compile(_torch_layer(case.activation), fullgraph=True, dynamic=False)


def torch_linear(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    layer = _torch_layer(case.activation)
    return lambda: layer(X, W, b)


def compiled_torch_linear(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    layer = _compiled_torch_layer(case)
    return lambda: layer(X, W, b)


def onednn(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    """The operators that torch's compiler emits for constant weights."""
    operators = library.xp.ops.mkldnn
    packed = operators._reorder_linear_weight(W, case.rows)
    multiply = operators._linear_pointwise.default
    return lambda: multiply(X, packed, b, "none", [], "")


def onnx_runtime(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    # One Gemm over flat rows is the best that its optimizer can make of MatMul and Add.
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["X", "W", "b"], ["Y"], transB=1)],
        "linear",
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, [case.rows, case.n])],
        [helper.make_tensor_value_info("Y", TensorProto.FLOAT, [case.rows, case.m])],
        [numpy_helper.from_array(W, "W"), numpy_helper.from_array(b, "b")],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = machine.THREADS
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    inputs = {"X": X.reshape(case.rows, case.n)}
    return lambda: session.run(["Y"], inputs)


def jitted_plain(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    import jax

    layer = jax.jit(lambda X, kernel, b: X @ kernel + b)
    return functools.partial(layer, X, W.T, b)  # transposed once, as Flax holds it


def jitted_linear(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    import jax

    import xplinear

    return functools.partial(
        jax.jit(functools.partial(xplinear.linear, layout="in_out")), X, W.T, b
    )


def linear_then_numpy(case: Linear, library: Library, *operands: Array) -> Call:
    first, second = linear(case, library, *operands), plain(case, library, *operands)
    return lambda: (first(), second())


def linear_then_torch(case: Linear, library: Library, *tensors: Array) -> Call:
    # On the same memory, as above: a second W would measure the cache, not the thread pools.
    first = linear(case, library, *(tensor.numpy() for tensor in tensors))
    second = torch_linear(case, library, *tensors)
    return lambda: (library.xp.from_numpy(first()), second())


def attention(case: Attention, library: Library, Q: Array, K: Array, V: Array) -> Call:
    from xplinear import attention

    return lambda: attention(Q, K, V, causal="lower_right")


def attention_gradients(
    case: Attention, library: Library, Q: Array, K: Array, V: Array, dY: Array
) -> Call:
    from xplinear import attention_vjp

    def call() -> list[Array]:
        Y, pullback = attention_vjp(Q, K, V, causal="lower_right")
        return [Y, *pullback(dY)[:3]]

    return call


def plain_attention(case: Attention, library: Library, Q: Array, K: Array, V: Array) -> Call:
    bias = None  # one query sees every key
    if case.queries > 1:
        bias = library.send(formulas.causal_bias(case.positions, case.keys, case.dtype))
    return lambda: formulas.attention_weights(library.xp, Q, K, bias) @ V


def torch_attention(case: Attention, library: Library, Q: Array, K: Array, V: Array) -> Call:
    attend, causal = library.xp.nn.functional.scaled_dot_product_attention, case.queries > 1
    return lambda: attend(Q, K, V, is_causal=causal)


def einlinear(case: Einsum, library: Library, X: Array, W: Array, b: Array) -> Call:
    from xplinear import einlinear

    return lambda: einlinear(case.spec, X, W, b)


def einsum(case: Einsum, library: Library, X: Array, W: Array, b: Array) -> Call:
    xp, b = library.xp, b.reshape(case.broadcast_bias)
    options = {} if xp.__name__ == "torch" else {"optimize": True}
    return lambda: xp.einsum(case.spec, X, W, **options) + b


def training_step(
    case: Case, library: Library, X: Array, targets: Array, *parameters: Array
) -> Call:
    from xplinear import linear_vjp

    def call() -> list[Array]:
        H, first = linear_vjp(X, *parameters[:2], activation="relu")
        logits, second = linear_vjp(H, *parameters[2:])
        dH, dW2, db2 = second(formulas.loss_gradient(logits, targets))
        _, dW1, db1 = first(dH, wrt=("W", "b"))
        return formulas.descend(list(parameters), [dW1, db1, dW2, db2])

    return call


def plain_training_step(case: Case, library: Library, *operands: Array) -> Call:
    return lambda: formulas.training_step(*operands)
