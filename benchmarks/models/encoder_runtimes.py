"""An encoder in 8 bits on ONNX Runtime and on OpenVINO, each exported for its case's shape."""

import functools
import math
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..harness import machine
from ..harness.disk import kept
from ..harness.formulas import Array
from .encoder_cases import SOURCES, Encoding
from .examples import pretrained

Encode = Callable[[Array], Array]
_FEWEST_CALIBRATION_BATCHES, _FEWEST_CALIBRATION_TOKENS = 8, 2048


def _plain_attention(module: Any, Q: Any, K: Any, V: Any, mask: Any, **_: Any) -> Any:
    """Spelled as ONNX Runtime's optimizer knows it. Only a padded batch has a mask."""
    scores = Q @ K.transpose(2, 3) / math.sqrt(int(Q.shape[-1]))
    weights = (scores if mask is None else scores + mask).softmax(dim=-1)
    return (weights @ V).transpose(1, 2), None


def _export_onnx(case: Encoding, folder: Path) -> None:
    import torch
    from transformers import AttentionInterface
    from transformers.models.whisper.modeling_whisper import WhisperAttention

    AttentionInterface.register("plain", _plain_attention)
    network, batch = case.network(attn_implementation="plain"), case.checked()[0][0]
    for module in network.modules():
        # Whisper's is made like BERT's, for which the optimizer has both its fusions.
        if isinstance(module, WhisperAttention):
            module.k_proj.bias, module.scaling = torch.nn.Parameter(0 * module.v_proj.bias), 1
    path, inputs = folder / "model.onnx", (torch.from_numpy(batch),)
    torch.onnx.export(network, inputs, path, input_names=["batch"], opset_version=17, dynamo=False)


def _with_first_residual_last(model: Any) -> Any:
    """Or the optimizer would take the sum with the positions for a bias, and miss one attention."""
    norm = next(node for node in model.graph.node if node.op_type == "LayerNormalization")
    for node in model.graph.node:
        if node.op_type == "Add" and node.input[0] == norm.input[0]:
            node.input.reverse()
    return model


def _quantize_onnx(case: Encoding, operator: str, saturates: bool, folder: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    config = pretrained("AutoConfig", SOURCES[case.model])
    exported = kept(f"{case.file_name}-onnx", functools.partial(_export_onnx, case))
    kind = config.model_type.replace("whisper", "vit")
    options, sizes = FusionOptions(kind), (config.num_attention_heads, config.hidden_size)
    options.use_multi_head_attention = operator == "MultiHeadAttention"
    model = _with_first_residual_last(onnx.load(exported / "model.onnx"))
    # Level 1 would turn a ViT's products into Gemm nodes, which no fusion knows.
    fused = optimize_model(model, kind, *sizes, options, opt_level=int(kind == "bert"))
    if len(fused.get_nodes_by_op_type(operator)) != config.num_hidden_layers:
        raise RuntimeError(f"ONNX Runtime did not fuse {operator}, so it is not at its best")
    if all(each.domain != "com.microsoft" for each in fused.model.opset_import):
        fused.model.opset_import.add(domain="com.microsoft", version=1)
    quantize_dynamic(
        fused.model,
        folder / "model.onnx",
        ["MatMul", "Attention"],
        per_channel=True,
        reduce_range=saturates,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def onnx_runtime(operator: str, case: Encoding, threads: int | None = None) -> Encode:
    """Dynamic int8. `operator` is the one into which attention is fused."""
    import onnxruntime

    saturates = not machine.has_vnni()  # then its weights must keep to 7 bits
    name = f"{case.file_name}-onnxruntime-{version('onnxruntime')}-{operator}-{8 - saturates}"
    folder = kept(name, functools.partial(_quantize_onnx, case, operator, saturates))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or machine.THREADS
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    return lambda batch: session.run(None, {"batch": batch})[0]


def _quantize_openvino(case: Encoding, folder: Path) -> None:
    import nncf
    import openvino
    import torch

    enough = math.ceil(_FEWEST_CALIBRATION_TOKENS / (case.count * case.tokens))
    batches = case.batches(max(enough, _FEWEST_CALIBRATION_BATCHES), seed=1)
    example = torch.from_numpy(batches[0])
    with torch.no_grad():
        model = openvino.convert_model(case.network(), example_input=example, input=example.shape)
    data, kind = nncf.Dataset(list(batches)), nncf.ModelType.TRANSFORMER
    quantized = nncf.quantize(model, data, subset_size=len(batches), model_type=kind)
    openvino.save_model(quantized, folder / "model.xml", compress_to_fp16=False)


def openvino_static(case: Encoding) -> Encode:
    import openvino

    name = f"{case.file_name}-openvino-{version('openvino')}"
    folder = kept(name, functools.partial(_quantize_openvino, case))
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": machine.THREADS,
        "ENABLE_HYPER_THREADING": True,  # or it would leave out CPUs that the others use
    }
    request = openvino.compile_model(folder / "model.xml", "CPU", settings).create_infer_request()
    return lambda batch: request.infer([batch], share_inputs=True)[0]
