"""DTensor operands on two gloo ranks, on loopback. Each rank runs this file as a script."""

import datetime
import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from xplinear import Linear, einlinear, linear

pytestmark = pytest.mark.only("torch")

# The axis of X, W and b that is sharded; None where the operand is replicated.
SHARDINGS = {"column": (None, 0, 0), "row": (2, 1, None), "samples": (0, None, None)}
# Each takes (X, W, b), and comes with what a user of torch alone would write.
CALLS = {
    "linear": (linear, F.linear),
    "no bias": (lambda X, W, b: linear(X, W), lambda X, W, b: F.linear(X, W)),
    "gelu": (
        lambda X, W, b: linear(X, W, b, activation="gelu"),
        lambda X, W, b: F.gelu(F.linear(X, W, b)),
    ),
    "in_out": (lambda X, W, b: linear(X, W.t(), b, layout="in_out"), F.linear),
    "layer": (lambda X, W, b: Linear(W, b)(X), F.linear),
    "einlinear": (lambda X, W, b: einlinear("bld,md->blm", X, W, b), F.linear),
}


def observe(function, plain, mesh, axes):
    """The placements and collectives of both passes, and the largest error beside one process."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    torch.manual_seed(0)
    whole = [torch.randn(shape, requires_grad=True) for shape in ((4, 3, 8), (6, 8), (6,))]
    sharded = [
        distribute_tensor(tensor, mesh, [Replicate() if axis is None else Shard(axis)])
        for tensor, axis in zip(whole, axes, strict=True)
    ]

    def passes(function, operands):
        Y = function(*operands)
        gradients = torch.autograd.grad(Y.square().sum(), operands, allow_unused=True)
        return [Y, *(gradient for gradient in gradients if gradient is not None)]

    with CommDebugMode() as forward:
        function(*sharded)
    with CommDebugMode() as both:
        results = passes(function, sharded)
    pairs = zip(results, passes(plain, whole), strict=True)
    return {
        "placements": [str(result.placements[0]) for result in results],
        "forward": {str(name): count for name, count in forward.get_comm_counts().items()},
        "both": {str(name): count for name, count in both.get_comm_counts().items()},
        "error": max(((a.full_tensor() - b).norm() / b.norm()).item() for a, b in pairs),
    }


def run_rank(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh

    store = dist.FileStore(os.path.join(folder, "store"), 2)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    mesh = init_device_mesh("cpu", (2,))
    report = {
        f"{sharding} {name}": [observe(function, pair[1], mesh, axes) for function in pair]
        for sharding, axes in SHARDINGS.items()
        for name, pair in CALLS.items()
    }
    dist.barrier()
    dist.destroy_process_group()
    with open(os.path.join(folder, f"{rank}.json"), "w", encoding="utf-8") as file:
        json.dump(report, file)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    if sys.platform != "win32":  # whose loopback interface has no fixed name
        environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), folder], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_placements_and_collectives_are_those_of_torch_alone(reports, sharding, name):
    for report in reports:
        ours, plain = report[f"{sharding} {name}"]
        for aspect in ("placements", "forward", "both"):
            assert ours[aspect] == plain[aspect]
        if torch.__version__ < "2.13" and plain["error"] > 1:
            pytest.skip("this torch's own F.linear gets the gradients of a partial sum wrong")
        assert ours["error"] < 1e-6


def test_sharded_weights_stay_sharded_and_the_forward_pass_sends_nothing(reports):
    column, row = (reports[0][f"{sharding} no bias"][0] for sharding in ("column", "row"))
    Y, _, dW = column["placements"]
    assert (Y, dW, column["forward"]) == ("S(2)", "S(0)", {})
    Y, _, _ = row["placements"]
    assert (Y.removesuffix("(sum)"), row["forward"]) == ("P", {})
    assert row["both"], "squaring a partial sum needs a collective, which the count must see"


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
