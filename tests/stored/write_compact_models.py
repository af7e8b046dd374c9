"""Add a folder of this release's torch models: write_compact_models.py RELEASE."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from xplinear._models.io.saved import VERSION
from xplinear.torch import FreezeConfig, accelerate, freeze, state_dict

FOLDER = Path(__file__).parent / f"models{VERSION}_{sys.argv[1]}"
TOKENS = torch.tensor([[4, 0, 2]])
FOLDER.mkdir()
torch.set_grad_enabled(False)
torch.manual_seed(0)


def tied(*middle):
    model = nn.Sequential(nn.Embedding(5, 32), *middle, nn.Linear(32, 5, bias=False)).eval()
    model[-1].weight = model[0].weight
    return model


for storage in (None, "bfloat16", "int8", "int8_rotated", "int4"):
    model = tied(nn.Linear(32, 32), nn.GELU(), nn.BatchNorm1d(3))
    freeze(model, storage)
    save_file(state_dict(model), FOLDER / f"{storage or 'packed'}.safetensors")
    np.save(FOLDER / f"{storage or 'packed'}.npy", model(TOKENS).numpy())

model = tied(nn.Sequential(nn.Linear(32, 32), nn.GELU()))
model[0].weight[:, 3] *= 300  # an input of unlike size
for name, convert in (("accelerated", accelerate), ("int8", lambda each: freeze(each, "int8"))):
    convert(model)
    torch.save({"model": model, "tokens": TOKENS, "Y": model(TOKENS)}, FOLDER / f"model_{name}.pt")
program = torch.export.export(model, (TOKENS,))
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)  # which has this machine's paths
torch.export.save(program, FOLDER / "exported.pt2")
np.save(FOLDER / "exported.npy", model(TOKENS).numpy())

sizes = {"vocab_size": 5, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
experts = {"intermediate_size": 32, "num_local_experts": 2, "num_key_value_heads": 1}
for config in (
    transformers.MixtralConfig(**sizes, **experts),
    transformers.GPT2Config(**sizes, n_positions=4, n_inner=32, bos_token_id=1, eos_token_id=2),
):
    with TemporaryDirectory() as dense:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(dense)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            dense, quantization_config=FreezeConfig("int4", embeddings=True)
        )
        model.save_pretrained(FOLDER / config.model_type)
        np.save(FOLDER / f"{config.model_type}.npy", model(TOKENS).logits.numpy())
