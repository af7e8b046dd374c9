"""The comparisons for a GPU, the most telling first, since a time budget may cut them short."""

from collections.abc import Sequence
from dataclasses import replace

from . import contenders as ways
from .cases import Case, Copy, Linear
from .catalog import linear_on, own_spelling
from .comparison import Comparison, Target, speed
from .contenders import Contender
from .libraries import GPU_BACKENDS

_LEADING = [(1,), (8, 128), (8192,), (8, 1), (16,), (4, 2048), (256,)]
_SHAPES = [
    *(Linear(leading, n, m) for leading in _LEADING for n, m in [(768, 3072), (4096, 14336)]),
    *(Linear(leading, 14336, 4096) for leading in _LEADING[:3]),
    Linear((5,), 771, 3001),
    Linear((7, 139), 771, 3001),
]
_SQUARE, _COPIED = Linear((8192,), 8192, 8192, "relu"), Copy(1024)
# On a CPU these only try the harness out, so they are few and small.
_CPU_SHAPES = [Linear((1,), 96, 384), Linear((8, 16), 96, 384)]
_CPU_SQUARE, _CPU_COPIED = Linear((128,), 128, 128, "relu"), Copy(64)

_FORMS = [("float16", None), ("float16", "gelu_tanh"), ("float32", "relu"), ("bfloat16", "relu")]
_COMPILED_SHAPES = 6  # compiling takes seconds a case


def comparisons(backend: str) -> list[Comparison]:
    on_gpu = backend in GPU_BACKENDS
    shapes, square, copied = (
        (_SHAPES, _SQUARE, _COPIED) if on_gpu else (_CPU_SHAPES, _CPU_SQUARE, _CPU_COPIED)
    )
    cases = [
        replace(shape, dtype=dtype, activation=activation)
        for shape in shapes
        for dtype, activation in _FORMS
        if dtype != "bfloat16" or len(shape.leading) == 1  # CuPy's @ has no 3-D bfloat16
    ]
    beside_peers = _torch if backend.startswith("torch") else _cupy
    chosen = [
        *_ceilings(backend, square, copied),
        *beside_peers(backend, cases, own_spelling("torch-cuda" if on_gpu else "torch")),
    ]
    return chosen if on_gpu else [replace(comparison, targets=()) for comparison in chosen]


def _ceilings(backend: str, square: Linear, copied: Copy) -> list[Comparison]:
    copy = Contender("a copy", ways.copy, backend)
    bare = Contender("the bare product", ways.bare_product, backend)
    squares: dict[str, Sequence[Case]] = {
        dtype: [replace(square, dtype=dtype)] for dtype in ("bfloat16", "float16", "float32")
    }
    nearly_all = [Target("lowest", 0.95, group="bfloat16")]
    return [
        Comparison("gpu-bandwidth", copy, [], {"all": [copied]}, unit="GB/s"),
        Comparison("gpu-bare-product", linear_on(backend), [bare], squares, nearly_all),
    ]


def _cupy(backend: str, cases: list[Linear], torch_linear: Contender) -> list[Comparison]:
    ours, dot = linear_on(backend), Contender("dot, then bias", ways.dot, backend)
    stacked = [case for case in cases if len(case.leading) > 1 and case.dtype == "float16"]
    groups: dict[str, Sequence[Case]] = {"all": cases, "3-D float16": stacked}
    targets = [replace(target, group="all") for target in speed(2, 0.95)]
    targets += [Target("geometric mean", 5, group="3-D float16")]
    return [
        Comparison("gpu-matmul", ours, [own_spelling(backend)], groups, targets),
        Comparison("gpu-dot", ours, [dot], {"all": cases}),
        Comparison(
            "gpu-torch", ours, [torch_linear], {"all": cases}, [Target("geometric mean", 1)]
        ),
    ]


def _torch(backend: str, cases: list[Linear], torch_linear: Contender) -> list[Comparison]:
    ours = linear_on(backend)
    compiled = Contender("torch.compile", ways.compiled_torch_linear, backend)
    fusable = [case for case in cases if case.activation == "gelu_tanh"][:_COMPILED_SHAPES]
    cases = sorted(cases, key=fusable.__contains__)  # a slow compiler then costs no other case
    groups: dict[str, Sequence[Case]] = {
        "no activation": [case for case in cases if case.activation is None],
        "activation": [case for case in cases if case.activation is not None],
    }
    targets = [Target("most extra µs", 3), Target("geometric mean", 1.1, group="activation")]
    return [
        Comparison("gpu-torch", ours, [torch_linear], groups, targets),
        Comparison("gpu-compile", ours, [compiled], {"all": fusable}),
    ]
