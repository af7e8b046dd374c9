"""The quickstart, which needs only the base install. tests/integration has the rest."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

QUICKSTART = Path(__file__).parents[2] / "examples" / "quickstart.py"


def quickstart(*arguments):
    return subprocess.run(
        [sys.executable, QUICKSTART, *arguments],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},  # a pipe on Windows, which has no ᵀ
        check=False,
    )


@pytest.mark.only("numpy", "torch", "cupy", "jax")
def test_the_quickstart_shows_agreement_a_refusal_and_speed(xp):
    done = quickstart("--backend", xp.name)
    assert done.returncode == 0, done.stderr
    assert f"float32 on {xp.name}" in done.stdout
    assert float(re.search(r"largest difference: (\S+)", done.stdout)[1]) < 1e-5
    assert re.search(r"ValueError: .*column", done.stdout)
    assert len(re.findall(r"µs +[\d.]+x", done.stdout)) == 4


def test_an_unknown_backend_lists_the_valid_ones():
    done = quickstart("--backend", "tensorflow")
    assert done.returncode != 0
    assert re.search(r"numpy.*torch.*cupy.*jax", done.stderr.splitlines()[-1])
