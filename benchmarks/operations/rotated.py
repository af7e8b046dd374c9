"""Single products with "int8_rotated", beside torch's 8-bit layers, "int8" and the CPU's peak."""

import pickle
import warnings
from dataclasses import dataclass, replace
from typing import Any

from ..harness import machine
from ..harness.cases import Linear
from ..harness.ceilings import INTEGER_PEAK
from ..harness.comparison import Call, Comparison, Contender, Team
from ..harness.formulas import Array
from ..harness.libraries import Library


@dataclass(frozen=True)
class EightBits(Linear):
    precision = "int8"
    layers = 1


@dataclass(frozen=True)
class FromMemory(EightBits):
    """One call passes through more layers than the caches hold."""

    @property
    def layers(self) -> int:
        return -(-machine.uncached_bytes() // (self.m * self.n))

    @property
    def nbytes(self) -> int:
        return self.layers * super().nbytes

    @property
    def flops(self) -> int:
        return self.layers * super().flops


@dataclass(frozen=True)
class Coarse(EightBits):
    """As torch rounds X: to 7 bits, under one scale for all its rows."""

    precision = "int7"


def frozen(case: Any, library: Library, X: Array, W: Array, b: Array) -> Call:
    from xplinear import Linear

    # Unpickling gives each layer memory of its own, much sooner than freezing does.
    stored = pickle.dumps(
        Linear(W, b, activation=case.activation).freeze(case.storage, quantize_inputs=True)
    )
    first, *others = (pickle.loads(stored) for _ in range(case.layers))

    def call() -> Array:
        for layer in others:
            layer(X)
        return first(X)

    return call


def _dynamic(engine: str, X: Array, W: Array, b: Array) -> Call:
    import torch

    torch.backends.quantized.engine = engine
    model = torch.nn.Sequential(torch.nn.Linear(*W.shape[::-1]))
    model[0].load_state_dict({"weight": W, "bias": b})
    with warnings.catch_warnings(action="ignore"):  # that it is deprecated
        layer = torch.ao.quantization.quantize_dynamic(model)[0]
    return lambda: layer(X)


def with_fbgemm(case: Coarse, library: Library, *operands: Array) -> Call:
    return _dynamic("fbgemm", *operands)


def with_onednn(case: Coarse, library: Library, *operands: Array) -> Call:
    return _dynamic("onednn", *operands)


def _coarse(case: EightBits) -> Coarse:
    return Coarse(case.leading, case.n, case.m)


def _with_gelu(case: EightBits) -> EightBits:
    return replace(case, activation="gelu")


def _cases(text: str, kind: type[EightBits] = EightBits) -> list[EightBits]:
    shapes = (map(int, word.split(",")) for word in text.split())
    return [kind((rows,), n, m) for rows, n, m in shapes]


_ROTATED = Contender('"int8_rotated"', frozen, "torch", storage="int8_rotated")
_GROUPED = replace(_ROTATED, name='"int8"', storage="int8")
_GELU = replace(_ROTATED, name="with GELU", variant=_with_gelu)
_DYNAMIC = Team(
    "`quantize_dynamic`",
    (
        Contender("FBGEMM", with_fbgemm, "torch", _coarse),
        Contender("oneDNN", with_onednn, "torch", _coarse),
    ),
)
_LARGE = _cases("""512,768,768 512,768,3072 512,3072,768 700,896,4096 512,4096,4096
    2048,1024,1024 2048,2048,2048""")
_SMALL = _cases("""32,384,384 32,768,3072 32,4096,4096 128,384,1536 128,768,768 128,3072,768
    200,640,640 512,384,384 1100,384,1536 1100,1536,384""")
_WIDENING = _cases("24,384,1536 128,384,1536 1536,384,1536")
_FEW = _cases("1,960,2560 4,960,2560 8,960,2560 16,960,2560 1,4096,4096 16,4096,4096", FromMemory)
_TITLE = '"int8_rotated" with `quantize_inputs`'

COMPARISONS = [
    Comparison("rotated-torch", _TITLE, _ROTATED, [_DYNAMIC], _SMALL + _LARGE),
    Comparison(
        "rotated-peak", _TITLE, _ROTATED, [INTEGER_PEAK], _WIDENING + _LARGE, "% of the peer"
    ),
    Comparison("rotated-gelu", f"{_TITLE} and GELU", _GELU, [_ROTATED], _WIDENING, "x the time"),
    Comparison("rotated-few-rows", f"{_TITLE}, from memory", _ROTATED, [_GROUPED], _FEW),
]
