"""Runs the cases of `traced_calls` through torch's tracers."""

import torch
from torch.export import Dim
from torch.testing import assert_close
from traced_calls import CASES, LENGTHS, Case

from xplinear import Linear

STORAGES = [None, "float16", "bfloat16", "int8"]
NAMES = [*CASES, "frozen"]
EXAMPLE = 5, 6, 7


def frozen(storage, seed, n=4, m=3):
    return Linear.init(n, m, like=torch.zeros(0), rng=seed).freeze(storage)


def case_named(name):
    if name in CASES:
        return CASES[name]
    layers = [frozen(storage, seed) for storage in STORAGES for seed in range(2)]
    return Case(lambda X: tuple(layer(X) for layer in layers), "BL4")


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *operands):
        return self.function(*operands)


def tensors(case, lengths):
    return tuple(map(torch.from_numpy, case.arrays(*lengths)))


def check(case, traced, all_lengths=LENGTHS):
    for lengths in all_lengths:
        operands = tensors(case, lengths)
        assert_close(tuple(traced(*operands)), case.function(*operands), atol=1e-4, rtol=1e-4)


def varying(case, name=str):
    names = {axis: name(axis) for axis in "BLS"}
    return [{i: names[a] for i, a in enumerate(axes) if a in names} for axes in case.axes()]


def export(case, strict):
    dynamic = (tuple(varying(case, Dim)),)
    module, example = Module(case.function), tensors(case, EXAMPLE)
    return torch.export.export(module, example, dynamic_shapes=dynamic, strict=strict)


def check_compile(case, dynamic):
    torch.compiler.reset()
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(case.function, fullgraph=True, dynamic=dynamic, backend=backend)
    check(case, compiled, [(6, 7, 8), (7, 8, 9), *LENGTHS[:3]])
    assert len(graphs) == (1 if dynamic else 2)


def check_export(case, strict):
    program = export(case, strict)
    assert "xplinear" not in program.graph_module.code
    check(case, program.module())
