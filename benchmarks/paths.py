"""Lists the shapes where the kernel's chosen path is over 15% slower than another, on one thread.

python -m benchmarks.paths [WEIGHTS ...] [--all]
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from .harness.pairs import least_seconds, use_one_thread

_WEIGHTS = "out_in", "in_out", "float64", "frozen", "bfloat16", "int8", "int4"
_ROWS = 1, 3, 6, 12, 24, 40, 64, 160, 1000
_INPUTS = 4, 16, 32, 96, 256, 1024, 4096
_OUTPUTS = 1, 2, 4, 8, 24, 64, 512, 2048
_MOST_MULTIPLICATIONS = 2e8
_ALLOWED = 1.15


def _layer(weights: str, W: Any) -> Callable[[Any], Any]:
    from xplinear import Linear, linear

    if weights == "in_out":
        return partial(linear, W=W.T.copy(), layout="in_out")
    if weights == "out_in":
        return partial(linear, W=W)
    return Linear(W).freeze(None if weights in ("frozen", "float64") else weights)


def _seconds_by_path(call: Callable[[], Any], rounds: int) -> dict[str, float]:
    """For each path that can take the call, with the chosen one first."""
    from xplinear._kernel import native

    def forced(path: str | None) -> str:
        native.force_path(path)
        call()
        return native.last_path()

    paths = list(dict.fromkeys(map(forced, (None, *native.PATHS))))
    seconds = least_seconds([partial(forced, path) for path in paths], rounds)
    native.force_path(None)
    return dict(zip(paths, seconds, strict=True))


def main() -> None:
    use_one_thread()
    import numpy as np

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="*", help=", ".join(_WEIGHTS))
    parser.add_argument("--all", action="store_true", help="list the right choices too")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.weights) - set(_WEIGHTS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(_WEIGHTS)}.")
    random = np.random.default_rng(0)
    for weights in options.weights or _WEIGHTS:
        are_slow, dtype = [], "float64" if weights == "float64" else "float32"
        for n, m in itertools.product(_INPUTS, _OUTPUTS):
            if weights == "int4" and n % 32:
                continue
            layer = _layer(weights, random.random((m, n), dtype))
            for rows in (rows for rows in _ROWS if rows * n * m <= _MOST_MULTIPLICATIONS):
                call = partial(layer, random.random((rows, n), dtype))
                seconds = _seconds_by_path(call, options.rounds)
                ratio = next(iter(seconds.values())) / min(seconds.values())
                are_slow.append(ratio > _ALLOWED)
                if are_slow[-1] or options.all:
                    times = ", ".join(f"{path} {s * 1e6:.1f}" for path, s in seconds.items())
                    print(f"{ratio:5.2f}x {weights} {rows} x {n} -> {m}: {times} µs", flush=True)
        print(f"{weights}: {sum(are_slow)} of {len(are_slow)} shapes take a slower path\n")


if __name__ == "__main__":
    main()
