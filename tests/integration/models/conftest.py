"""The examples on real models. These tests download weights and need `transformers`."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
# Or transformers would take examples/accelerate.py for Hugging Face's package.
if importlib.util.find_spec("accelerate") is None:
    sys.modules["accelerate"] = None
sys.path.append(str(EXAMPLES))


@pytest.fixture(scope="session", params=["numpy", "torch", "jax"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def run_example():
    def run(name, *arguments):
        command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
        environment = os.environ | {"PYTHONIOENCODING": "cp1252"}  # a pipe on Windows
        done = subprocess.run(
            command, capture_output=True, encoding="utf-8", env=environment, check=False
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
