"""`from_checkpoint` on what AutoGPTQ, GPTQModel, AutoAWQ and AutoRound really write."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from xplinear import FrozenLinear

M, N, SIZE = 64, 128, 32
IN_TURN = torch.arange(N, dtype=torch.int32) // SIZE
SCATTERED = IN_TURN[torch.randperm(N, generator=torch.Generator().manual_seed(0))]


def quantized(bits, groups, least_zero):
    """A dense module whose weights lie on the levels, with its scales and zero points."""
    torch.manual_seed(bits)
    zeros = torch.randint(least_zero, 2**bits, (M, N // SIZE)).float()
    scales = (torch.rand(zeros.shape) + 0.5).half().float()
    dense = torch.nn.Linear(N, M, bias=False)
    dense.weight.data = scales[:, groups] * (torch.randint(2**bits, (M, N)) - zeros[:, groups])
    return dense, scales, zeros


def weights(module, config):
    tensors = {f"up.{name}": tensor for name, tensor in module.state_dict().items()}
    return FrozenLinear.from_checkpoint(tensors, "up.", config).thaw().weight


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_auto_gptq(bits):
    # The package itself no longer imports beside today's transformers.
    (folder,) = importlib.util.find_spec("auto_gptq").submodule_search_locations
    path = Path(folder, "nn_modules", "qlinear", "qlinear_cuda.py")
    spec = importlib.util.spec_from_file_location("qlinear_cuda", path)
    spec.loader.exec_module(packer := importlib.util.module_from_spec(spec))
    config = {"quant_method": "gptq", "bits": bits, "group_size": SIZE, "desc_act": True}

    def packed(least_zero):
        dense, scales, zeros = quantized(bits, SCATTERED, least_zero)
        zeros[0, 0] *= least_zero
        module = packer.QuantLinear(bits, SIZE, N, M, False, weight_dtype=torch.float32)
        module.pack(dense, scales, zeros, SCATTERED)
        return module, dense.weight

    module, W = packed(least_zero=1)
    assert torch.equal(weights(module, config), W)
    with pytest.raises(ValueError, match="zero points of 0"):
        weights(packed(least_zero=0)[0], config)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptqmodel(bits, version):
    import gptqmodel
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    options = {"bits": bits, "group_size": SIZE, "sym": False, "desc_act": True}
    config = gptqmodel.QuantizeConfig(format=version, offload_to_disk=False, **options)
    config.meta_set_versionable("quantizer", [f"gptqmodel:{gptqmodel.__version__}"])
    dense, scales, zeros = quantized(bits, SCATTERED, int((bits, version) == (3, "gptq")))
    module = TorchLinear(in_features=N, out_features=M, bias=False, **options)
    module.pack_original(dense, scales, zeros, SCATTERED)
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(module, config)
    assert torch.equal(weights(module, json.loads(json.dumps(config.to_dict()))), dense.weight)


def test_auto_awq(monkeypatch):
    # Importing the package would import every model, which needs an older transformers.
    spec = importlib.util.find_spec("awq")
    monkeypatch.setitem(sys.modules, "awq", importlib.util.module_from_spec(spec))
    from awq.modules.linear.gemm import WQLinear_GEMM

    dense, scales, zeros = quantized(4, IN_TURN, 0)
    module = WQLinear_GEMM.from_linear(dense, 4, SIZE, scales=scales.T, zeros=zeros.T)
    assert torch.equal(weights(module, transformers.AwqConfig(4, SIZE)), dense.weight)


@pytest.mark.parametrize(
    ("form", "is_symmetric"),
    [
        ("auto_round", False),
        ("auto_round", True),
        ("auto_round:gptqmodel", False),
        ("auto_gptq", False),
        ("auto_awq", False),
        ("mlx", False),
    ],
)
def test_auto_round(tmp_path, form, is_symmetric):
    from auto_round import AutoRound

    torch.manual_seed(0)
    sizes = {"hidden_size": N, "intermediate_size": N, "num_attention_heads": 2, "vocab_size": 256}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    dense = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    up, down = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
    own = {} if "awq" in form else {up: {"bits": 8, "group_size": 32}}
    options = {"bits": 4, "group_size": 64, "sym": is_symmetric, "layer_config": own}
    AutoRound(
        model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **options
    ).quantize_and_save(str(tmp_path), format=form)

    (path,) = tmp_path.glob("**/config.json")
    config = json.loads(path.read_text())
    tensors = {}
    for file in path.parent.glob("*.safetensors"):
        tensors |= safetensors.torch.load_file(file)
    for name in (up, down):
        settings = config.get("quantization") or config["quantization_config"]
        W = FrozenLinear.from_checkpoint(tensors, f"{name}.", settings).thaw().weight
        error = (W - dense[f"{name}.weight"]).norm() / dense[f"{name}.weight"].norm()
        assert error < (0.01 if name in own else 0.11)  # a level's step is 0.3 of that norm
