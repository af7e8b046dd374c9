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
_EXPORTED = "ONNX Runtime or OpenVINO, int8"  # the faster on each case
_GENERATE = "compiled-generate", "the same, uncompiled"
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
    "attention-quantized": Row(
        "`attention` with `quantize_inputs`", "attention-quantized", "`attention` without"
    ),
    "experts": Row("`indexed_linear` on NumPy", "experts-*", "a NumPy loop"),
    "accelerate": Row("Models under `accelerate`", "accelerate-inference", "the plain model"),
    "encoders-onnx": Row(
        "Frozen encoders, 512 tokens or more", "encoders-batch-int8_rotated", _ONNX
    ),
    "smollm-prompt": Row("Frozen SmolLM2-360M, prompt", *_SMOLLM, "*prompt*"),
    "smollm-decode": Row("Frozen SmolLM2-360M, decoding", *_SMOLLM, "*tokens"),
    "compiled-batch": Row(
        "Compiled 8-bit encoders, 512 tokens or more", "compiled-batch", _EXPORTED
    ),
    "compiled-short": Row("Compiled 8-bit encoders, 24 tokens", "compiled-short", _EXPORTED),
    "compiled-serving": Row(
        "Compiled 8-bit MiniLM, four request threads", "compiled-serving", _ONNX
    ),
    "compiled-padding": Row("A reranker with `skip_padding`", "compiled-padding", _EXPORTED),
    "compiled-float32": Row("A compiled float32 encoder", "compiled-float32", "Inductor"),
    "compiled-prompt": Row("Compiled 8-bit SmolLM2-360M, prompt", *_GENERATE, "* 1 new"),
    "compiled-decode": Row("Compiled 8-bit SmolLM2-360M, decoding", *_GENERATE, "* 32 new"),
}


def comparisons(patterns: Iterable[str]) -> list[Comparison]:
    """Those of the rows whose names match."""
    rows = {}
    for pattern in patterns:
        if not (matches := {name: row for name, row in ROWS.items() if fnmatch(name, pattern)}):
            raise LookupError(f"the page has no row {pattern}. It has {', '.join(ROWS)}.")
        rows |= matches
    return [part for row in rows.values() for part in row.parts()]
