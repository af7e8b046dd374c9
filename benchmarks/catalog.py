"""The cases, comparisons and targets of each backend. Those for a GPU are in `catalog_gpu`."""

from collections.abc import Sequence
from dataclasses import replace

from . import contenders as ways
from . import machine
from .cases import Attention, AttentionGradients, Case, Einsum, Linear, TrainingStep
from .ceilings import FMA_PEAK, READ_BANDWIDTH
from .comparison import Comparison, Target, speed
from .contenders import Contender

Shapes = dict[str, Sequence[Linear]]

# Each shape of the suite, and a ragged neighbour.
_SUITE, _RAGGED = zip(
    (Linear((1,), 16, 16), Linear((1,), 19, 13)),
    (Linear((32,), 64, 64), Linear((29,), 67, 61)),
    (Linear((1,), 768, 3072), Linear((1,), 771, 3001)),
    (Linear((4,), 768, 3072), Linear((5,), 771, 3001)),
    (Linear((16,), 768, 3072), Linear((19,), 771, 3001)),
    (Linear((8, 1), 768, 3072), Linear((7, 1), 771, 3001)),
    (Linear((128,), 768, 3072), Linear((131,), 771, 3001)),
    (Linear((8, 128), 768, 768), Linear((7, 139), 751, 781)),
    (Linear((64, 16), 384, 1536), Linear((61, 17), 389, 1523)),
    (Linear((1,), 4096, 11008), Linear((1,), 4099, 10993)),
    (Linear((4,), 4096, 11008), Linear((3,), 4099, 10993)),
    (Linear((16,), 4096, 11008), Linear((13,), 4099, 10993)),
    (Linear((2048,), 2048, 2048), Linear((2039,), 2053, 2027)),
    (Linear((100000,), 32, 8), Linear((100003,), 35, 7)),
    (Linear((65536,), 64, 256), Linear((65521,), 61, 251)),
    strict=True,
)
SHAPES: Shapes = {"suite": _SUITE, "ragged": _RAGGED}

_FEW_ROWS: Shapes = {
    "suite": [*(Linear((rows,), 768, 3072) for rows in (1, 4, 16)), Linear((1,), 4096, 11008)],
    "ragged": [Linear((rows,), 771, 3001) for rows in (1, 5, 13)],
}
_MANY_ROWS = [case for case in _SUITE if case.rows >= 128]
_BOUND_BY_ARITHMETIC: Shapes = {
    "suite": [*(Linear((rows,), 768, 3072) for rows in (128, 512)), *_MANY_ROWS[1:4]],
    "ragged": [case for case in _RAGGED if case.rows >= 128 and case.n >= 384],
}
_BEYOND_THE_CACHE = Linear((1,), 16384, 16384)  # 256 MiB in int8
_ONE_ROW = [Linear((1,), 768, 3072), Linear((1,), 4096, 11008), _BEYOND_THE_CACHE]
_THREADED = [Linear((rows,), 768, 3072) for rows in (1, 16, 128)]

_PREFILL, _DECODE = Attention(1024, 1024), Attention(1, 512)
_ATTENTION: dict[str, Sequence[Case]] = {
    "causal": [_PREFILL],
    "one query": [_DECODE],
    "ragged": [Attention(777, 777, 10, 72), Attention(1, 1501, 10, 72)],
}
_SPECS = [
    Einsum("bn,mn->bm", "b=8 n=32 m=32"),
    Einsum("bn,mn->bm", "b=4 n=768 m=3072"),
    Einsum("bln,nm->blm", "b=8 l=64 n=384 m=1536"),
    Einsum("bld,hkd->bhlk", "b=4 l=128 d=768 h=12 k=64"),
    Einsum("bld,hkd->bhlk", "b=4 l=1 d=768 h=12 k=64"),
    Einsum("bhlk,dhk->bld", "b=4 h=12 l=128 k=64 d=768"),
    Einsum("bhld,bhsd->bhls", "b=2 h=12 l=256 s=256 d=64"),
    Einsum("ebn,emn->ebm", "e=8 b=16 n=512 m=1024"),
    Einsum("bchw,oc->bohw", "b=8 c=64 h=28 w=28 o=128"),
    Einsum("bld,ml->bmd", "b=8 l=196 d=512 m=256"),
]


def linear_on(backend: str) -> Contender:
    return Contender("linear", ways.linear, backend)


def own_spelling(backend: str) -> Contender:
    if backend.startswith("torch"):
        return Contender("F.linear", ways.torch_linear, backend)
    return Contender("X @ W.T + b", ways.plain, backend)


def comparisons(backend: str, shapes: Shapes = SHAPES) -> list[Comparison]:
    """`shapes` stands in for the suite wherever a comparison runs all of it."""
    particular = {"numpy": _numpy, "torch": _torch, "jax": _jax}.get(backend)
    ours, theirs = linear_on(backend), own_spelling(backend)
    targets = {"numpy": speed(2.2, 0.95), "torch": speed(1.6, 0.95, forgiven_us=2)}
    return [
        Comparison("float32", ours, [theirs], _with(shapes), targets.get(backend, [])),
        *(particular(shapes) if particular else []),
        *_attention(backend),
        *([] if backend == "strict" else [_einlinear(backend)]),  # the standard has no einsum
    ]


def _with(
    shapes: Shapes, dtype: str = "float32", activation: str | None = None
) -> dict[str, Sequence[Case]]:
    return {
        name: [replace(case, dtype=dtype, activation=activation) for case in cases]
        for name, cases in shapes.items()
    }


def _numpy(shapes: Shapes) -> list[Comparison]:
    linear, plain = linear_on("numpy"), own_spelling("numpy")
    careful = Contender("NumPy, in place", ways.careful_gelu_tanh)
    step = Contender("linear_vjp", ways.training_step)
    plain_step = Contender("plain NumPy", ways.plain_training_step)
    network: dict[str, Sequence[Case]] = {"all": [TrainingStep(64, 784, 512, 10)]}
    gelu, half = _with(shapes, activation="gelu_tanh"), _with(_FEW_ROWS, "float16")
    return [
        Comparison("gelu_tanh", linear, [careful], gelu, speed(2.5, 1.1)),
        Comparison("float16", linear, [plain], half, [Target("lowest", 50)]),
        *_frozen(shapes),
        *_resources(),
        Comparison("training-step", step, [plain_step], network, [Target("lowest", 1.15)]),
    ]


def _frozen(shapes: Shapes) -> list[Comparison]:
    frozen = Contender("frozen float32", ways.frozen)
    onnx_runtime = Contender("ONNX Runtime", ways.onnx_runtime)
    onednn = Contender("prepacked oneDNN", ways.onednn, "torch")
    jax = Contender("jitted JAX", ways.jitted_plain, "jax")
    nine_tenths = [Target("lowest", 0.9)]
    return [
        Comparison("frozen-onnxruntime", frozen, [onnx_runtime], _with(shapes), speed(1.15, 0.95)),
        Comparison("frozen-onednn", frozen, [onednn], _with(shapes)),
        Comparison("frozen-jax", frozen, [jax], _with(shapes)),
        *(
            Comparison(
                f"frozen-{storage}",
                Contender(f"frozen {storage}", ways.frozen, storage=storage),
                [frozen],
                {"all": [_BEYOND_THE_CACHE]},
                [Target("lowest", bound)],
            )
            for storage, bound in [("bfloat16", 1.8), ("int8", 3)]
        ),
        Comparison("fma-peak", frozen, [FMA_PEAK], _with(_BOUND_BY_ARITHMETIC), nine_tenths),
        Comparison("read-bandwidth", frozen, [READ_BANDWIDTH], {"all": _ONE_ROW}, nine_tenths),
    ]


def _resources() -> list[Comparison]:
    linear = linear_on("numpy")
    taller = Contender("linear, 10x the rows", ways.linear, taller=10)
    sizes: dict[str, Sequence[Case]] = {
        "suite": _SUITE,
        "10x the rows": [case.taller(10) for case in _SUITE],
    }
    scratch = [Target("highest", 16 * machine.THREADS)]
    # Linear growth is 10x. A fifth more allows for noise, and for data that leaves the cache.
    linear_growth = [Target("highest", 12)]
    return [
        Comparison("memory", linear, [], sizes, scratch, "MiB"),
        Comparison("growth", taller, [linear], {"all": _MANY_ROWS}, linear_growth, "x the time"),
        *(
            Comparison(
                f"alternating-{backend}",
                Contender(f"linear, then {own_spelling(backend).name}", way, backend, repeats=2),
                [linear, own_spelling(backend)],
                {"all": _THREADED},
                [Target("highest", 1.5)],
                "x the time",
            )
            for backend, way in [
                ("numpy", ways.linear_then_numpy),
                ("torch", ways.linear_then_torch),
            ]
        ),
        # Waking from the sleep that it is measured over costs the process about 0.01%.
        Comparison("idle", linear, [], {"all": _THREADED[1:2]}, [Target("highest", 0.1)], "% CPU"),
    ]


def _torch(shapes: Shapes) -> list[Comparison]:
    ours, theirs, targets = linear_on("torch"), own_spelling("torch"), speed(1.3, 0.95, 2)
    return [
        Comparison(dtype, ours, [theirs], _with(shapes, dtype), targets)
        for dtype in ("float16", "bfloat16")
    ]


def _jax(shapes: Shapes) -> list[Comparison]:
    ours = Contender("jitted linear", ways.jitted_linear, "jax")
    theirs = Contender("jitted X @ W + b", ways.jitted_plain, "jax")
    return [Comparison("jit", ours, [theirs], _with(shapes))]


def _attention(backend: str) -> list[Comparison]:
    ours = Contender("attention", ways.attention, backend)
    plain = Contender("the plain formula", ways.plain_attention, backend)
    fused = Contender("scaled_dot_product_attention", ways.torch_attention, backend)
    if backend != "numpy":
        theirs = fused if backend.startswith("torch") else plain
        return [Comparison("attention", ours, [theirs], _ATTENTION)]
    targets = [Target("lowest", 4, group="causal"), Target("lowest", 1, group="one query")]
    beside_torch = [Target("lowest", 1, group="causal")]
    gradients = Contender("attention_vjp", ways.attention_gradients)
    return [
        Comparison("attention", ours, [plain], _ATTENTION, targets),
        Comparison(
            "attention-torch", ours, [replace(fused, backend="torch")], _ATTENTION, beside_torch
        ),
        *(
            Comparison(
                f"attention-memory-{name}",
                way,
                [],
                {"all": [case]},
                [Target("highest", 256)],
                "MiB",
            )
            for name, way, case in [
                ("forward", ours, Attention(16384, 16384)),
                ("backward", gradients, AttentionGradients(16384, 16384)),
            ]
        ),
    ]


def _einlinear(backend: str) -> Comparison:
    ours = Contender("einlinear", ways.einlinear, backend)
    theirs = Contender("einsum + b", ways.einsum, backend)
    targets = speed(1.5, 1) if backend == "numpy" else []
    return Comparison("einlinear", ours, [theirs], {"all": _SPECS}, targets)
