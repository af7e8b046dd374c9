"""The rows of docs/performance.md, and the comparisons that measure them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatch

from . import catalog
from .harness.comparison import Comparison
from .harness.results import Record


@dataclass(frozen=True)
class Row:
    work: str
    comparisons: str  # a name or a pattern, as are the cases
    peer: str
    cases: str = "*"

    def has(self, record: Record) -> bool:
        return (
            record["peer"] == self.peer
            and fnmatch(record["comparison"], self.comparisons)
            and fnmatch(record["case"], self.cases)
        )

    def parts(self) -> list[Comparison]:
        """Its comparisons, without their other peers and cases."""
        return [
            replace(
                each,
                peers=[peer for peer in each.peers if peer.name == self.peer],
                cases=[case for case in each.cases if fnmatch(case.label, self.cases)],
            )
            for each in catalog.named([self.comparisons])
        ]


_NUMPY, _TORCH, _ONNX = "NumPy at its best", "`F.linear`", "ONNX Runtime, int8"
_ENCODERS = "Frozen encoders, 512 tokens or more", "encoders-batch-int8_rotated"
_SMOLLM = "freeze-smollm-int8_rotated", "float32"
# By the names that --page and the README's figures use.
ROWS = {
    "numpy": Row("`linear` on NumPy, float32", "numpy-float32", _NUMPY),
    "numpy-gelu": Row("`linear` on NumPy, with GELU", "numpy-gelu_tanh", _NUMPY),
    "torch": Row("`linear` on torch, float32", "torch-float32", _TORCH),
    "torch-bfloat16": Row("`linear` on torch, bfloat16", "torch-bfloat16", _TORCH),
    "torch-training": Row("`linear` on torch, with gradients", "torch-training", _TORCH),
    "dask": Row("`linear` on Dask, with an activation", "cluster", "Dask's `X @ W.T + b`"),
    "layer-float32": Row("A float32 layer, 128 rows or more", "frozen-many-rows", "ONNX Runtime"),
    "layer-bfloat16": Row("A bfloat16 layer", "torch-frozen-bfloat16", _TORCH),
    "layer-gguf": Row("A GGUF layer, 4 to 8 bits", "quantized-ggml", "ggml at its best"),
    "layer-rotated": Row("An 8-bit layer, 32 rows or more", "rotated-torch", "`quantize_dynamic`"),
    "attention-numpy": Row("`attention` on NumPy", "numpy-attention", _NUMPY),
    "attention-torch": Row(
        "`attention` on torch", "torch-attention-lengths", "torch's fused attention"
    ),
    "attention-masks": Row("`attention` with a mask", "attention-masks", "torch's fused attention"),
    "experts": Row("`indexed_linear` on NumPy", "experts-*", "a NumPy loop"),
    "accelerate": Row("Models under `accelerate`", "accelerate-inference", "the plain model"),
    "encoders-float32": Row(*_ENCODERS, "float32"),
    "encoders-onnx": Row(*_ENCODERS, _ONNX),
    "encoders-openvino": Row(*_ENCODERS, "OpenVINO, int8"),
    "encoders-short": Row("Frozen encoders, 24 tokens", "encoders-short-int8_rotated", _ONNX),
    "smollm-prompt": Row("Frozen SmolLM2-360M, prompt", *_SMOLLM, "*prompt*"),
    "smollm-decode": Row("Frozen SmolLM2-360M, decoding", *_SMOLLM, "*tokens"),
}


def comparisons(patterns: Iterable[str]) -> list[Comparison]:
    """Those of the rows whose names match."""
    rows = {}
    for pattern in patterns:
        if not (matches := {name: row for name, row in ROWS.items() if fnmatch(name, pattern)}):
            raise LookupError(f"the page has no row {pattern}. It has {', '.join(ROWS)}.")
        rows |= matches
    return [part for row in rows.values() for part in row.parts()]
