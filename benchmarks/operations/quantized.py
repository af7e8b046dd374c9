"""Single products with quantized weights, beside ggml and ONNX Runtime."""

from typing import Any

import numpy as np

from ..harness import machine
from ..harness.comparison import Call, Comparison, Contender, Team
from ..harness.formulas import Array
from ..harness.libraries import Library
from . import ggml
from .quantized_cases import Quantized, rounding


def _imported(case: Quantized, blocks: Array) -> Any:
    from xplinear import FrozenLinear

    return FrozenLinear.from_gguf(blocks, case.kind, quantize_inputs=case.rounds)


def _through(layers: list[Any], X: Array) -> Call:
    return lambda: [layer(X) for layer in layers][0]  # noqa: RUF015 (every layer must run)


def from_blocks(case: Quantized, library: Library, X: Array, blocks: Array) -> Call:
    return _through([_imported(case, blocks) for _ in range(case.layers)], X)


def matmul_nbits(case: Quantized, library: Library, X: Array, blocks: Array) -> Call:
    """The levels and scales of Q4_0 or Q8_0, with every layer's product in one graph."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    blocks = blocks.reshape(case.m, case.n // 32, -1)
    scales, levels = blocks[:, :, :2].copy().view("float16").astype("float32"), blocks[:, :, 2:]
    if case.kind == "Q4_0":
        levels = np.concatenate([levels & 15, levels >> 4], axis=-1)
        bits, levels = 4, levels[:, :, ::2] | levels[:, :, 1::2] << 4
    else:
        bits, levels = 8, levels ^ 128
    options = {"K": case.n, "N": case.m, "bits": bits, "block_size": 32, "accuracy_level": 4}
    nodes, constants, results = [], [], []
    for i in range(case.layers):
        # Rolled, so that the optimizer finds no two layers alike.
        constants += [
            numpy_helper.from_array(np.roll(levels, i, axis=0), f"B{i}"),
            numpy_helper.from_array(np.roll(scales, i, axis=0).ravel(), f"S{i}"),
        ]
        ends = ["X", f"B{i}", f"S{i}"], [f"Y{i}"]
        nodes.append(helper.make_node("MatMulNBits", *ends, domain="com.microsoft", **options))
        results += [helper.make_tensor_value_info(f"Y{i}", TensorProto.FLOAT, [case.rows, case.m])]
    inputs = [helper.make_tensor_value_info("X", TensorProto.FLOAT, X.shape)]
    graph = helper.make_graph(nodes, "layers", inputs, results, constants)
    sets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = machine.THREADS
    session = onnxruntime.InferenceSession(
        helper.make_model(graph, opset_imports=sets, ir_version=8).SerializeToString(),
        settings,
        providers=["CPUExecutionProvider"],
    )
    return lambda: session.run(None, {"X": X})[0]


def _cases(kinds: str, *rows: int) -> list[Quantized]:
    return [Quantized((count,), 4096, 4096, kind=kind) for kind in kinds.split() for count in rows]


_COMMON, _ROWS = "Q4_0 Q4_K Q6_K Q8_0", (1, 4, 16, 128, 512)
_INTEGERS = Contender("`quantize_inputs`", from_blocks, variant=rounding)
_ONNX = Contender("ONNX Runtime's MatMulNBits", matmul_nbits, variant=rounding)
_GGML = Team(
    "ggml at its best",
    (
        Contender("ggml", ggml.plain, variant=rounding),
        Contender("ggml, repacked", ggml.repacked, variant=rounding),
    ),
)

COMPARISONS = [
    Comparison(
        "quantized-ggml",
        "GGUF types with `quantize_inputs`",
        _INTEGERS,
        [_GGML],
        _cases(_COMMON, *_ROWS),
    ),
    Comparison(
        "quantized-onnx",
        "4 and 8 bits with `quantize_inputs`",
        _INTEGERS,
        [_ONNX],
        _cases("Q4_0 Q8_0", *_ROWS),
    ),
]
