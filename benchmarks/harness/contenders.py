"""The ways to compute a case. Each takes the case, the library and the operands, does what a
program would do once, and returns the call that is timed.
"""

import functools
from typing import Any

import numpy as np

from . import formulas, machine
from .cases import Attention, Linear
from .comparison import Call
from .formulas import Array
from .libraries import Library

# Up to here np.dot's shorter dispatch beats @. Beyond, it loses by clearing its result first.
_MOST_FLOPS_FOR_DOT = 1e6


def linear(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    from xplinear import linear

    if (activation := case.activation) is None:
        return lambda: linear(X, W, b)
    return lambda: linear(X, W, b, activation=activation)


def frozen(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    import xplinear

    layer = xplinear.Linear(W, b, activation=case.activation).freeze(case.storage)
    return lambda: layer(X)


def typed(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    if case.activation is None:
        return lambda: X @ W.T + b
    return lambda: formulas.activate(library.xp, X @ W.T + b, case.activation)


def flattened(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    """One 2-D product, with the bias added in place. The views are made beforehand."""
    xp, rows, columns, activation = library.xp, X.reshape(-1, case.n), W.T, case.activation
    product = np.matmul if xp is np and case.flops > _MOST_FLOPS_FOR_DOT else xp.dot
    activate = formulas.activate_in_place if xp is np else functools.partial(formulas.activate, xp)

    def call() -> Array:
        Z = product(rows, columns)
        Z += b
        return Z if activation is None else activate(Z, activation)

    def widened() -> Array:  # BLAS has no float16
        wide = rows.astype("float32"), W.astype("float32")
        return formulas.layer_in_place(*wide, b, activation).astype("float16")

    return widened if xp is np and case.dtype == "float16" else call


def bare_product(case: Linear, library: Library, X: Array, W: Array, b: Array) -> Call:
    product, columns = library.xp.mm if library.xp.__name__ == "torch" else library.xp.dot, W.T
    return lambda: product(X, columns)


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


def attention(case: Attention, library: Library, Q: Array, K: Array, V: Array) -> Call:
    from xplinear import attention

    return lambda: attention(Q, K, V, causal="lower_right")


def attention_vjp(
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


def attention_in_place(case: Attention, library: Library, Q: Array, K: Array, V: Array) -> Call:
    bias = formulas.causal_bias(case.positions, case.keys, case.dtype)

    def call() -> Array:
        scores = (Q * case.depth**-0.5) @ K.mT
        if case.queries > 1:
            scores += bias
        scores -= scores.max(axis=-1, keepdims=True)
        return np.exp(scores, out=scores) @ V / scores.sum(axis=-1, keepdims=True)

    return call


def torch_attention(case: Attention, library: Library, Q: Array, K: Array, V: Array) -> Call:
    attend, causal = library.xp.nn.functional.scaled_dot_product_attention, case.queries > 1
    return lambda: attend(Q, K, V, is_causal=causal)
