"""What the tests of the operators share."""

import contextlib

import pytest
import torch

from xplinear import _kernel

needs_operators = [
    pytest.mark.only("torch"),
    pytest.mark.skipif(_kernel.ISA is None, reason="needs the kernel"),
    # torch's own forward-mode rules load through its deprecated jit.script.
    pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning"),
]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def tensors(*shapes, **options):
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    return [torch.tensor(each.numpy(), **{"dtype": torch.float32, **options}) for each in drawn]


@contextlib.contextmanager
def profiled():
    """A list that gets the name of everything that ran."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    names += [event.name for event in profile.function_events]


def compiled(function, **options):
    """`function`, compiled whole, and a list that gets the code of each graph."""
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, fullgraph=True, backend=backend, **options), graphs


def gradients(function, *operands):
    """The result, and its gradients for a cotangent that tells its elements apart."""
    Y = function(*operands)
    wanted = [each for each in operands if each is not None and each.requires_grad]
    return Y, *torch.autograd.grad(Y, wanted, tensors(Y.shape, dtype=Y.dtype))
