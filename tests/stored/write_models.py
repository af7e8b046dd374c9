"""Add converted torch models to the current format's folder, after `write.py`."""

from pathlib import Path

import torch
from torch import nn

from xplinear._storage.pickles import FORMAT
from xplinear.torch import accelerate, freeze

for name, convert in {
    "accelerated": accelerate,
    "int8": lambda model: freeze(model, "int8"),
}.items():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8), nn.Linear(8, 5, bias=False))
    model[2].weight = model[0].weight
    convert(model)
    tokens = torch.tensor([[4, 0, 2]])
    with (Path(__file__).parent / f"format{FORMAT}/model_{name}.pt").open("xb") as file:
        torch.save({"model": model, "tokens": tokens, "Y": model(tokens).detach()}, file)
