from types import SimpleNamespace

import pytest
import torch

from xplinear import _kernel
from xplinear._core.settings import PORTABLE
from xplinear._models.compile.program import Program


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    """What the kernel ran: each call's steps, and its spans. No program may decline its call."""
    if _kernel.ISA is None or PORTABLE:
        pytest.skip("the backend leaves everything to torch")
    seen = SimpleNamespace(calls=[], spans=[], declined=0, programs=0)
    create, run = Program.__init__, Program.run

    def creating(program, steps, *others):
        create(program, steps, *others)
        program.names = [step.function + "s" * (len(step.operations) > 1) for step in steps]
        seen.programs += 1

    def running(program, inputs, spans=()):
        results = run(program, inputs, spans)
        seen.calls.append(" ".join(program.names))
        seen.spans += spans
        seen.declined += results is None
        return results

    monkeypatch.setattr(Program, "__init__", creating)
    monkeypatch.setattr(Program, "run", running)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield seen
    assert not seen.declined
