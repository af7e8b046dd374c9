"""The comparisons for a GPU, the most telling first, since a time budget may cut them short."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from .catalog import linear_on, shapes, typed_on
from .harness import contenders as ways
from .harness.cases import Case, Linear, bare
from .harness.comparison import Call, Comparison, Contender
from .harness.libraries import GPU_BACKENDS
from .operations import gpu_cases as own
from .operations.gpu_cases import CachedAttention, Copy, Frozen, Mixture, Step

_LEADING = ["1", "8,128", "8192", "8,1", "16", "4,2048", "256"]
_SHAPES = [f"{rows},{widths}" for rows in _LEADING for widths in ("768,3072", "4096,14336")]
_SHAPES += [*(f"{rows},14336,4096" for rows in _LEADING[:3]), "5,771,3001", "7,139,771,3001"]
_TELLING_SHAPES, _SMALL_SHAPES = ["1,4096,14336", "8,128,768,3072"], ["1,32,48", "2,5,32,48"]
_FORMS = [("float16", None), ("float16", "gelu_tanh"), ("float32", "relu"), ("bfloat16", "relu")]
_COMPILED_SHAPES = 6  # compiling takes seconds a case
_HALF = {"dtype": "float16"}


@dataclass(frozen=True)
class _Field:
    """The contenders of one backend."""

    backend: str
    torch: str | None  # the backend of torch's contenders, if there are any

    @property
    def is_torch(self) -> bool:
        return self.backend.startswith("torch")

    @property
    def copy(self) -> Contender:
        return Contender("a copy of as many bytes", own.copy, self.backend, own.as_copy)

    @property
    def product(self) -> Contender:
        return Contender("the bare product", ways.bare_product, self.backend, own.as_product)

    def compare(
        self,
        name: str,
        subject: tuple[str, Callable[..., Call]],
        plain: Callable[..., Call],
        in_torch: Callable[..., Call],
        *,
        reading: Sequence[Case] = (),
        computing: Sequence[Case] = (),
    ) -> Iterator[Comparison]:
        """Beside the dense spellings, and beside the ceiling that bounds each case."""
        ours, name = Contender(*subject, self.backend), f"{self.backend}-{name}"
        peers = [Contender("the plain spelling", plain, self.backend, own.as_dense)]
        peers = [] if self.is_torch else peers
        peers += [Contender("torch", in_torch, self.torch, own.as_dense)] if self.torch else []
        yield Comparison(name, ours.name, ours, peers, [*reading, *computing])
        for kind, peer, cases in ("copy", self.copy, reading), ("peak", self.product, computing):
            if cases:
                yield Comparison(f"{name}-{kind}", ours.name, ours, [peer], cases, "% of the peer")


def comparisons(
    backend: str, *, small: bool = False, every_shape: bool = True, with_torch: bool = True
) -> list[Comparison]:
    """Small cases only try the harness out, and a CPU has no others."""
    on_gpu = backend in GPU_BACKENDS
    small, torch = small or not on_gpu, "torch-cuda" if on_gpu else "torch"
    field = _Field(backend, torch if with_torch or backend == torch else None)
    side = 64 if small else 8192
    listed = _SMALL_SHAPES if small else _SHAPES if every_shape else _TELLING_SHAPES
    copied = [Copy((16 if small else 512 * side,), 64, 64)]
    copy = Contender("a copy", own.copy, backend)
    return [
        Comparison(f"{backend}-copy", "A copy", copy, [], copied, "GB/s"),
        *_of_models(field, side),
        *_of_linear(field, side, listed, compiles=every_shape and not small),
    ]


def _of_models(field: _Field, side: int) -> Iterator[Comparison]:
    """On a GPU, `side` is 8192."""
    few, many = (
        [Frozen((n,), side, side, storage=s, **_HALF) for s in ("int8", "int4") for n in rows]
        for rows in ([1, 8], [max(side // 128, 9), side // 4])
    )
    yield from field.compare(
        "frozen",
        ("a frozen layer", own.frozen),
        ways.typed,
        ways.torch_linear,
        reading=few,
        computing=many,
    )
    heads = max(side // 256, 2), max(side // 64, 8)
    yield from field.compare(
        "attention-half",
        ("`attention`", ways.attention),
        ways.plain_attention,
        ways.torch_attention,
        reading=[CachedAttention(1, side, *heads, **_HALF)],
        computing=[CachedAttention(max(side // 4, 17), max(side // 4, 17), *heads, **_HALF)],
    )
    mixture = Mixture(1, 16, 2, max(side // 4, 32), side // 8, **_HALF)
    yield from field.compare(
        "experts",
        ("`indexed_linear`", own.indexed),
        own.plain_experts,
        own.plain_experts,
        reading=[mixture, replace(mixture, storage="int4")],
        computing=[replace(mixture, tokens=side // 4)],
    )
    yield from field.compare(
        "step",
        ("`linear_vjp` and its pullback", own.step),
        own.plain_step,
        own.autograd_step,
        computing=[Step((side // 4,), side // 8, side // 2, "tanh", **_HALF)],
    )


def _of_linear(
    field: _Field, side: int, listed: list[str], *, compiles: bool
) -> Iterator[Comparison]:
    backend, ours = field.backend, linear_on(field.backend)
    squares = [
        Linear((side,), side, side, "relu", dtype=d) for d in ("bfloat16", "float16", "float32")
    ]
    product = Contender("the bare product", ways.bare_product, backend, bare)
    yield Comparison(f"{backend}-peak", "`linear`", ours, [product], squares, "% of the peer")
    cases = [
        replace(shape, dtype=dtype, activation=activation)
        for shape in shapes(" ".join(listed))
        for dtype, activation in _FORMS
        if dtype != "bfloat16" or len(shape.leading) == 1  # CuPy's @ has no 3-D bfloat16
    ]
    plain = [typed_on(backend), Contender("dot, then bias", ways.flattened, backend)]
    peers = [] if field.is_torch else plain
    peers += [typed_on(field.torch)] if field.torch else []
    fusable = [case for case in cases if case.activation == "gelu_tanh"][:_COMPILED_SHAPES]
    cases.sort(key=fusable.__contains__)  # a slow compiler then costs no other case
    yield Comparison(f"{backend}-layers", "`linear`", ours, peers, cases)
    if field.is_torch and compiles:
        compiled = Contender("`torch.compile`", ways.compiled_torch_linear, backend)
        yield Comparison(f"{backend}-compile", "`linear`", ours, [compiled], fusable)
