"""Calls a second from request threads, as a share of the main thread's, on NumPy and torch."""

import argparse
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from xplinear import Linear

Cases = Iterator[tuple[str, Callable[[], Any]]]

_CALLERS = 1, 2, 4, 8
# Long enough for the threads of the last turn to stop spinning, and for this one's to start.
_SETTLING_SECONDS = 0.03


def _layers(convert: Callable[[Any], Any]) -> Cases:
    random = np.random.default_rng(0)
    for rows, n, m in (1, 384, 1536), (16, 384, 1536), (256, 384, 1536), (1, 2048, 2048):
        layer = Linear(convert(random.standard_normal((m, n), np.float32))).freeze()
        X = convert(random.standard_normal((rows, n), np.float32))
        yield f"{rows} x {n} -> {m}", partial(layer, X)


def _numpy() -> Cases:
    return _layers(np.asarray)


def _torch() -> Cases:
    import torch

    return _layers(torch.from_numpy)


def _minilm() -> Cases:
    """A model of MiniLM's shape on 12 tokens, and what is left of it without its layers."""
    import torch
    from transformers import BertConfig, BertModel

    from xplinear.torch import freeze

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    config = BertConfig(vocab_size=1000, **sizes)
    frozen, hollow = (BertModel(config).eval().requires_grad_(False) for _ in range(2))
    freeze(frozen, "int8_rotated", quantize_inputs=True)
    for module in hollow.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = partial(lambda Y, _: Y, torch.zeros(1, 12, module.out_features))
        if hasattr(module, "intermediate_act_fn"):
            module.intermediate_act_fn = torch.nn.Identity()
    for label, model in ("frozen", frozen), ("torch's part alone", hollow):
        yield label, torch.inference_mode()(partial(model, torch.arange(12)[None]))


_SUITES = {"numpy": _numpy, "torch": _torch, "minilm": _minilm}


def _count_calls(call: Callable[[], Any], start: float, end: float) -> int:
    calls = 0
    while (now := time.perf_counter()) < end:
        call()
        calls += now >= start
    return calls


def _rate(call: Callable[[], Any], callers: int, seconds: float) -> float:
    """Of new threads together, or of this one if there are to be none."""
    start = time.perf_counter() + _SETTLING_SECONDS
    count = partial(_count_calls, call, start, start + seconds)
    if not callers:
        return count() / seconds
    ready = threading.Barrier(callers)
    with ThreadPoolExecutor(callers, initializer=ready.wait) as pool:
        counts = [pool.submit(count) for _ in range(callers)]
    return sum(count.result() for count in counts) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=_SUITES, default=list(_SUITES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.2, help="of each turn")
    options = parser.parse_args()
    print(f"{'Request threads':28}main, µs", *(f"{callers:5}" for callers in _CALLERS))
    for suite in options.suites:
        for label, call in _SUITES[suite]():
            call()
            rounds = [
                [_rate(call, callers, options.seconds) for callers in (0, *_CALLERS)]
                for _ in range(options.rounds)
            ]
            main_rates, *others = np.transpose(rounds)
            shares = (f"{statistics.median(rates / main_rates):5.2f}" for rates in others)
            micros = 1e6 / statistics.median(main_rates)
            print(f"{f'{suite}, {label}':28}{micros:8.1f}", *shares, flush=True)


if __name__ == "__main__":
    main()
