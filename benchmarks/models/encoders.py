"""Encoders under `xplinear.torch.freeze`, beside float32, ONNX Runtime and OpenVINO."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ..harness.comparison import Call, Comparison, Contender, Reporting, Team
from ..harness.libraries import Library
from .encoder_cases import Encoding, unit
from .encoder_runtimes import Encode, onnx_runtime, openvino_static

BATCHES = [
    Encoding("MiniLM", 8, 128),
    Encoding("BERT base", 4, 128),
    Encoding("ViT base", 3, 197),
    Encoding("Whisper base", 1, 1500),
]
SHORT_TEXTS = [Encoding("MiniLM", 1, 24), Encoding("BERT base", 1, 24)]


def _in_torch(storage: str | None, case: Encoding) -> Encode:
    import torch

    from xplinear.torch import freeze

    network = case.network()
    if storage:
        freeze(network, storage, quantize_inputs=True)
    return torch.inference_mode()(lambda batch: network(torch.from_numpy(batch)).numpy())


def _encoding(load: Callable[[Encoding], Encode], case: Encoding, library: Library) -> Call:
    encode, (batches, vectors) = load(case), case.checked()
    cosines = np.vecdot(unit(np.stack([encode(batch) for batch in batches])), vectors)
    notes = {"least cosine": float(cosines.min())}
    return Reporting(lambda: (encode(batches[0]), notes))


def _roughly(case: Encoding) -> Encoding:
    """For peers that round a whole tensor under one scale. Their notes give their error."""
    return replace(case, least_cosine=0.9)


def contender(name: str, load: Callable[[Encoding], Encode]) -> Contender:
    return Contender(name, partial(_encoding, load))


def runtime(name: str, load: Callable[[Encoding], Encode]) -> Contender:
    return replace(contender(name, load), variant=_roughly)


ONNX_OPERATORS = "Attention", "MultiHeadAttention"
_FUSIONS = tuple(
    runtime(f"ONNX Runtime with {operator}", partial(onnx_runtime, operator))
    for operator in ONNX_OPERATORS
)
_OPENVINO = runtime("OpenVINO, int8", openvino_static)
EXPORTED = *_FUSIONS, _OPENVINO


def _comparisons() -> Iterator[Comparison]:
    plain = contender("float32", partial(_in_torch, None))
    peers = [plain, Team("ONNX Runtime, int8", _FUSIONS), _OPENVINO]
    for storage in ("int8_rotated", "int8"):
        ours = contender(storage, partial(_in_torch, storage))
        for name, work, cases in [
            ("batch", "512 tokens or more", BATCHES),
            ("short", "one short text", SHORT_TEXTS),
        ]:
            title = f"Encoders frozen as {storage}, {work}"
            yield Comparison(f"encoders-{name}-{storage}", title, ours, peers, cases)


COMPARISONS = list(_comparisons())
