"""All of the GPU benchmarks, small, so that no mistake in them wastes a run on a GPU."""

import os
import sys

import pytest

from benchmarks import catalog_gpu, gpu
from benchmarks.harness import results
from benchmarks.harness.cases import check
from benchmarks.harness.trial import Trial

# CPU tensors stand in for CUDA's, in the contenders that CuPy's comparisons name too.
pytestmark = pytest.mark.only("cupy-simulated", "torch")

FAMILIES = ["copy", "frozen", "attention", "experts", "step", "peak", "layers"]


def small(xp):
    return catalog_gpu.comparisons(xp.name, small=True, with_torch=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_contender_is_right_and_can_be_timed(xp, family):
    families = {comparison: comparison.split("-")[1] for comparison in (c.name for c in small(xp))}
    assert set(families.values()) == set(FAMILIES)
    chosen = [comparison for comparison in small(xp) if families[comparison.name] == family]
    pairs = {(one, case) for each in chosen for one in each.contenders for case in each.cases}
    for contender, case in pairs:
        trial, view = Trial(contender, case), contender.view(case)
        check(trial.result()[0], view.answers(), view.precision)
        assert trial.time(1e-9)["seconds"] > 0


@pytest.mark.only("cupy-simulated")
def test_the_command_saves_each_case_as_it_goes(xp, monkeypatch, tmp_path):
    copy, path, counts = small(xp)[:1], tmp_path / "gpu.json", []

    def saving(record, path):
        counts.append(len(record["rows"]))
        results.save(record, path)

    monkeypatch.setattr(catalog_gpu, "comparisons", lambda *_, **__: copy)
    monkeypatch.setattr(gpu, "save", saving)
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"])  # which the command extends
    arguments = ["--backends", "cupy", "--small", "--no-tests", "--out", str(path)]
    monkeypatch.setattr(sys, "argv", ["gpu", *arguments])
    assert gpu.main() == 0
    assert counts == [0, 1, 1]
    assert [row["comparison"] for row in results.load(path)["rows"]] == ["cupy-copy"]
