"""`from_matmul_nbits` on ONNX Runtime's quantized products, which that library writes and runs."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)
from reference import random

from xplinear import FrozenLinear

M = 5


def quantized(n, **options):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> '
        f"g (float[3, {n}] X) => (float[3, {M}] Y) {{ Y = MatMul(X, W) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(random((n, M)), "W"))
    quantizer = MatMulNBitsQuantizer(model, algo_config=DefaultWeightOnlyQuantConfig(**options))
    quantizer.process()
    return quantizer.model.model


def assert_agrees(model, n):
    X = random((3, n))
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"X": X})
    (node,) = model.graph.node
    held = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    inputs = [held[name] for name in node.input[1:] if name]
    sizes = {each.name: each.i for each in node.attribute if each.name != "accuracy_level"}
    Y = FrozenLinear.from_matmul_nbits(*inputs, **sizes)(X)
    assert np.linalg.norm(Y - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("n", "block_size"), [(576, 256), (960, 128), (64, 32), (45, 64)])
def test_results_are_the_runtimes(n, block_size, bits, is_symmetric):
    assert_agrees(quantized(n, block_size=block_size, bits=bits, is_symmetric=is_symmetric), n)


def test_floating_zero_points_and_a_bias():
    model = quantized(80, block_size=32, is_symmetric=True)
    for name, values in {"zeros": 8 + random((M, 3)), "b": random(M)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    model.graph.node[0].input.extend(["zeros", "", "b"])
    assert_agrees(model, 80)
