"""Python imports this as it starts, in each process that inherits the simulator's PYTHONPATH."""

import sys
from pathlib import Path

_TESTS = str(Path(__file__).parents[2])

sys.path.insert(0, _TESTS)
from cuda_simulator.startup import wait_for_cupy  # noqa: E402

sys.path.remove(_TESTS)
wait_for_cupy()
