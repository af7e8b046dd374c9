"""torch's flags for compiling and exporting are the whole process's. Ours are each thread's."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import xplinear


def results(rows):
    """Of calls that are planned anew for each number of rows, with their routes."""
    generator = torch.Generator().manual_seed(0)
    X, W = (torch.randn(length, 64, generator=generator) for length in (rows, 48))
    layer = xplinear.Linear(W).freeze("int8", quantize_inputs=True)
    Q = X.reshape(1, 2, rows, 32)
    values = layer(X), layer.rows(torch.tensor([3])), xplinear.attention(Q, Q, Q, causal=True)
    return [str(layer.explain(X)), str(xplinear.explain(X, W)), *(Y.tolist() for Y in values)]


def while_compiling(work):
    torch.compile(lambda X: X + 1, backend=lambda graph, _: work() or graph)(torch.ones(1))


def while_exporting(work):
    class Working(torch.nn.Module):
        def forward(self, X):
            return work() or X + 1

    torch.export.export(Working(), (torch.ones(1),), strict=False)


@pytest.mark.one_graph
@pytest.mark.parametrize(("meanwhile", "rows"), [(while_compiling, 13), (while_exporting, 11)])
def test_an_eager_call_keeps_its_route_and_its_values(meanwhile, rows):
    found = []
    with ThreadPoolExecutor(1) as pool:
        meanwhile(lambda: found.append(pool.submit(results, rows).result()))
    assert found == [results(rows)]


@pytest.mark.one_graph
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("meanwhile", [while_compiling, while_exporting])
def test_a_batched_gradient_stays_right_beside_a_huge_bias(meanwhile):
    zeros, V = torch.zeros(1, 4, 2), torch.ones(1, 1, 4, 2, requires_grad=True)
    attend = partial(xplinear.attention, zeros, zeros, bias=torch.full((4, 4), -1e9))
    with ThreadPoolExecutor(1) as pool:
        meanwhile(lambda: pool.submit(lambda: torch.vmap(attend)(V).sum().backward()).result())
    torch.testing.assert_close(V.grad, torch.ones_like(V))
