"""The cases and comparisons for a CPU. Those for a GPU are in `catalog_gpu`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatch
from typing import Any

from .harness import contenders as ways
from .harness.cases import Attention, Linear, bare
from .harness.ceilings import FMA_PEAK, READ_BANDWIDTH
from .harness.comparison import Comparison, Contender, Team
from .models import chat, compiled, encoders, torch_accelerated, torch_frozen
from .operations import (
    attention,
    cluster,
    experts,
    quantized,
    rotated,
    torch_states,
)

# Names for several comparisons.
SETS = {
    "core": "numpy-float32 torch-float32 frozen-* *-tiny*",
    "quantized": "quantized-* rotated-* chat-*",
    "attention": "numpy-attention attention-* torch-attention-* experts-*",
    "torch-models": "torch-training freeze-* accelerate-* encoders-* compiled-*",
}

# Rows, inputs and outputs: each shape of the suite, and a ragged neighbour.
_PAIRS = """1,16,16 1,19,13        32,64,64 29,67,61            1,768,3072 1,771,3001
    4,768,3072 5,771,3001          16,768,3072 19,771,3001      8,1,768,3072 7,1,771,3001
    128,768,3072 131,771,3001      8,128,768,768 7,139,751,781  64,16,384,1536 61,17,389,1523
    1,4096,11008 1,4099,10993      4,4096,11008 3,4099,10993    16,4096,11008 13,4099,10993
    2048,2048,2048 2039,2053,2027  100000,32,8 100003,35,7      65536,64,256 65521,61,251"""


def shape(text: str) -> Linear:
    *leading, n, m = lengths = [int(length) for length in text.split(",")]
    if not leading or min(lengths) < 1:
        raise ValueError(text)
    return Linear(tuple(leading), n, m)


def shapes(text: str, **changes: Any) -> list[Linear]:
    return [replace(shape(word), **changes) for word in text.split()]


_ALL = shapes(_PAIRS)
_SUITE, _TINY = _ALL[::2], shapes("1,16,16 1,19,13 4,32,32")
_MANY_ROWS = [*(case for case in _ALL if case.rows >= 128), shape("512,768,3072")]
_ATTENTION = [Attention(1024, 1024), Attention(1, 512)]
_ATTENTION += [Attention(777, 777, 10, 72), Attention(1, 1501, 10, 72)]


def linear_on(backend: str) -> Contender:
    return Contender("`linear`", ways.linear, backend)


def typed_on(backend: str) -> Contender:
    if backend.startswith("torch"):
        return Contender("`F.linear`", ways.torch_linear, backend)
    return Contender("`X @ W.T + b`", ways.typed, backend)


def _peers(typed: Contender, careful: Any) -> list[Contender | Team]:
    """What users type; and on NumPy, the faster of that and a careful spelling."""
    best = Team("NumPy at its best", (typed, Contender("careful NumPy", careful)))
    return [typed, best] if typed.backend == "numpy" else [typed]


def _on_every_backend(backend: str) -> Iterator[Comparison]:
    torch = backend if backend.startswith("torch") else "torch"
    fused = Contender("torch's fused attention", ways.torch_attention, torch)
    plain = Contender("the plain formula", ways.plain_attention, backend)
    attending = {torch: [fused], "numpy": [*_peers(plain, ways.attention_in_place), fused]}
    for name, way, peers, cases in [
        ("float32", ways.linear, _peers(typed_on(backend), ways.flattened), _ALL),
        ("attention", ways.attention, attending.get(backend, [plain]), _ATTENTION),
    ]:
        ours = Contender(f"`{way.__name__}`", way, backend)
        yield Comparison(f"{backend}-{name}", f"{ours.name}, float32", ours, peers, cases)


def _on_numpy_and_torch(backend: str) -> Iterator[Comparison]:
    frozen, title = Contender("frozen", ways.frozen, backend), "A tiny frozen layer"
    dot = Contender("`np.dot`, no bias", ways.bare_product, variant=bare)
    peer = dot if backend == "numpy" else typed_on(backend)
    yield Comparison(f"{backend}-tiny-frozen", title, frozen, [peer], _TINY, "x the time")


def _on_numpy() -> Iterator[Comparison]:
    linear, peers = linear_on("numpy"), _peers(typed_on("numpy"), ways.flattened)
    cases = [replace(case, activation="gelu_tanh") for case in _SUITE]
    yield Comparison("numpy-gelu_tanh", "`linear`, with `gelu_tanh`", linear, peers, cases)


def _frozen() -> Iterator[Comparison]:
    frozen, onednn = (
        Contender("frozen float32", ways.frozen),
        Contender("oneDNN", ways.onednn, "torch"),
    )
    packed = [Contender("ONNX Runtime", ways.onnx_runtime), onednn]
    one_row = shapes("1,768,3072 1,4096,11008 1,16384,16384")  # the last is 256 MiB in int8
    for name, title, peers, cases in [
        ("many-rows", "128 rows and more", packed, _MANY_ROWS),
        ("few-rows", "1 to 32 rows", packed, [case for case in _SUITE if case.rows < 128]),
        ("peak", "128 rows and more", [FMA_PEAK], [case for case in _MANY_ROWS if case.n >= 384]),
        ("bandwidth", "one row", [READ_BANDWIDTH], one_row),
    ]:
        unit = "% of the peer" if peers[0] in (FMA_PEAK, READ_BANDWIDTH) else "x the speed"
        yield Comparison(f"frozen-{name}", f"Frozen float32, {title}", frozen, peers, cases, unit)


def _on_torch() -> Iterator[Comparison]:
    ours, peers = linear_on("torch"), [typed_on("torch")]
    yield from torch_states.COMPARISONS
    yield Comparison("torch-tiny", "A tiny `linear`", ours, peers, _TINY, "x the time")
    for dtype in ("float16", "bfloat16"):
        # On a CPU without half-precision instructions, torch needs many seconds for the others.
        cases = [replace(case, dtype=dtype) for case in _SUITE if case.flops < 1e9]
        yield Comparison(f"torch-{dtype}", f"`linear`, {dtype}", ours, peers, cases)
    sizes = [
        f"{rows},{widths}" for widths in ("576,1536", "2048,2048") for rows in (1, 16, 64, 512)
    ]
    frozen, cases = (
        Contender("frozen", ways.frozen, "torch"),
        shapes(" ".join(sizes), dtype="bfloat16"),
    )
    yield Comparison("torch-frozen-bfloat16", "A frozen layer, bfloat16", frozen, peers, cases)


def on_backend(backend: str) -> list[Comparison]:
    found = list(_on_every_backend(backend))
    if backend == "jax":
        ours = Contender("jitted `linear`", ways.jitted_linear, "jax")
        theirs = Contender("jitted `X @ W + b`", ways.jitted_plain, "jax")
        found += [Comparison("jax-jit", ours.name, ours, [theirs], _ALL)]
    particular = {"numpy": [*_on_numpy(), *_frozen()], "torch": [*_on_torch()]}
    if backend in particular:
        found += [*_on_numpy_and_torch(backend), *particular[backend]]
    library = backend.replace("numpy", "NumPy")
    return [replace(each, title=f"{library}: {each.title}") for each in found]


def named(patterns: Iterable[str], offered: list[Comparison] | None = None) -> list[Comparison]:
    """What these names, patterns or sets stand for; by default among everything for a CPU."""
    large = [*cluster.COMPARISONS, *quantized.COMPARISONS, *chat.COMPARISONS]
    large += [*attention.COMPARISONS, *experts.COMPARISONS, *rotated.COMPARISONS]
    large += [*torch_frozen.COMPARISONS, *torch_accelerated.COMPARISONS, *encoders.COMPARISONS]
    large += compiled.COMPARISONS
    found = {}
    offered = offered or [*on_backend("numpy"), *on_backend("torch"), *large]
    for pattern in (word for each in patterns for word in SETS.get(each, each).split()):
        if not (matches := {each.name: each for each in offered if fnmatch(each.name, pattern)}):
            raise LookupError(f"there is no comparison {pattern}. --list shows them.")
        found |= matches
    return list(found.values())
