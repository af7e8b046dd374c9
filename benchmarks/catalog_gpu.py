"""The comparisons for a GPU, the most telling first, since a time budget may cut them short."""

from dataclasses import dataclass, replace

from . import contenders as ways
from .cases import Linear, bare
from .catalog import linear_on, shapes, typed_on
from .comparison import Call, Comparison, Contender
from .formulas import Array
from .libraries import GPU_BACKENDS, Library

_LEADING = ["1", "8,128", "8192", "8,1", "16", "4,2048", "256"]
_SHAPES = [f"{rows},{widths}" for rows in _LEADING for widths in ("768,3072", "4096,14336")]
_SHAPES += [*(f"{rows},14336,4096" for rows in _LEADING[:3]), "5,771,3001", "7,139,771,3001"]
_FORMS = [("float16", None), ("float16", "gelu_tanh"), ("float32", "relu"), ("bfloat16", "relu")]
_COMPILED_SHAPES = 6  # compiling takes seconds a case


@dataclass(frozen=True)
class Copy(Linear):
    """X alone, whose bytes are read and written as fast as memory allows."""

    def answers(self) -> list[Array]:
        return [self.checked_part(self.operands()[0]).astype("float64")]


def _copy(case: Copy, library: Library, X: Array, W: Array, b: Array) -> Call:
    Y = library.xp.empty_like(X)
    copy_to = library.xp.Tensor.copy_ if library.xp.__name__ == "torch" else library.xp.copyto
    return lambda: (copy_to(Y, X), Y)[1]


def comparisons(backend: str) -> list[Comparison]:
    """On a CPU these only try the harness out, so they are few and small."""
    on_gpu, ours = backend in GPU_BACKENDS, linear_on(backend)
    side, torch_linear = 8192 if on_gpu else 128, typed_on("torch-cuda" if on_gpu else "torch")
    squares = [
        Linear((side,), side, side, "relu", dtype=d) for d in ("bfloat16", "float16", "float32")
    ]
    cases = [
        replace(shape, dtype=dtype, activation=activation)
        for shape in shapes(" ".join(_SHAPES) if on_gpu else "1,96,384 8,16,96,384")
        for dtype, activation in _FORMS
        if dtype != "bfloat16" or len(shape.leading) == 1  # CuPy's @ has no 3-D bfloat16
    ]
    copy, copied = Contender("a copy", _copy, backend), [Copy((512 * side,), 64, 64)]
    product = Contender("the bare product", ways.bare_product, backend, bare)
    found = [
        Comparison(f"{backend}-copy", "A copy", copy, [], copied, "GB/s"),
        Comparison(f"{backend}-peak", "`linear`", ours, [product], squares, "% of the peer"),
    ]
    if not backend.startswith("torch"):
        peers = [
            typed_on(backend),
            Contender("dot, then bias", ways.flattened, backend),
            torch_linear,
        ]
        return [*found, Comparison(f"{backend}-layers", "`linear`", ours, peers, cases)]
    compiled = Contender("`torch.compile`", ways.compiled_torch_linear, backend)
    fusable = [case for case in cases if case.activation == "gelu_tanh"][:_COMPILED_SHAPES]
    cases.sort(key=fusable.__contains__)  # a slow compiler then costs no other case
    return [
        *found,
        Comparison(f"{backend}-layers", "`linear`", ours, [torch_linear], cases),
        Comparison(f"{backend}-compile", "`linear`", ours, [compiled], fusable),
    ]
