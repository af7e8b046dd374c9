"""Pretrained encoders of text, images and speech: their inputs, and their float32 vectors."""

import io
import subprocess
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from ..harness.cases import Case
from ..harness.disk import kept
from ..harness.formulas import Array
from .examples import SENTENCES, pretrained

SOURCES = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "BERT base": "google-bert/bert-base-uncased",
    "ViT base": "google/vit-base-patch16-224",
    "Whisper base": "openai/whisper-base",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_CHECKED_BATCHES = 4
_SPEECH_RATE = 16_000


@dataclass(frozen=True)
class Encoding(Case):
    """From a batch without padding to one pooled vector for each of its members."""

    model: str
    count: int
    tokens: int
    least_cosine: float = 0.999  # of a vector with the true one, on average

    @property
    def label(self) -> str:
        return f"{self.model}, {self.count} × {self.tokens} tokens"

    @property
    def precision(self) -> str:
        return f"cosine {self.least_cosine}"

    @property
    def file_name(self) -> str:
        return f"{self.model}-{self.count}x{self.tokens}".replace(" ", "-")

    def network(self, **options: Any) -> Any:
        """A torch module in float32. The options are those of `from_pretrained`."""
        import torch

        is_speech, is_image = self.model.startswith("Whisper"), self.model.startswith("ViT")
        options |= {} if is_speech else {"add_pooling_layer": False}
        model = pretrained("AutoModel", SOURCES[self.model], dtype="float32", **options)

        class Pooled(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.encoder = model.encoder if is_speech else model

            def forward(self, batch: Any) -> Any:
                states = self.encoder(batch)[0]
                return states[:, 0] if is_image else states.mean(dim=1)

        return Pooled().eval()

    def batches(self, how_many: int, seed: int) -> Array:
        draw = {"ViT base": _images, "Whisper base": _speech}.get(self.model, _texts)
        members = draw(self, how_many * self.count, np.random.default_rng(seed))
        return members.reshape(how_many, self.count, *members.shape[1:])

    def checked(self) -> tuple[Array, Array]:
        """Some batches, of which the first is timed, and their unit vectors in float32."""

        def make(folder: Path) -> None:
            import torch

            batches, network = self.batches(_CHECKED_BATCHES, seed=0), self.network()
            with torch.inference_mode():
                vectors = [network(torch.from_numpy(batch)).numpy() for batch in batches]
            np.save(folder / "batches.npy", batches)
            np.save(folder / "vectors.npy", unit(np.stack(vectors)))

        folder = kept(self.file_name, make)
        return np.load(folder / "batches.npy"), np.load(folder / "vectors.npy")

    def checked_part(self, result: Array) -> Array:
        return unit(result)

    def answers(self) -> list[Array]:
        return [self.checked()[1][0]]


@dataclass(frozen=True)
class Reranking(Encoding):
    """From padded pairs of a title and a paragraph of Python's manual to one vector of scores.

    A batch stacks the tokens, their types and the mask.
    """

    def network(self, **options: Any) -> Any:
        import torch

        kind = "AutoModelForSequenceClassification"
        model = pretrained(kind, SOURCES[self.model], dtype="float32", **options)

        class Scoring(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, batch: Any) -> Any:
                tokens, types, mask = batch[0], batch[1], batch[2]
                if torch.jit.is_tracing():  # the form of mask that the peers' optimizers know
                    mask = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
                return self.model(tokens, attention_mask=mask, token_type_ids=types).logits.T

        return Scoring().eval()

    def batches(self, how_many: int, seed: int) -> Array:
        pairs = [
            (text.partition("\n")[0], " ".join(paragraph.split()))
            for text in topics.values()
            for paragraph in text.split("\n\n")
            if paragraph[:1].isalpha() and len(paragraph.split()) >= 12
        ]
        chosen = np.random.default_rng(seed).choice(pairs, how_many * self.count, replace=False)
        options = {"padding": "max_length", "truncation": True, "max_length": self.tokens}
        encoded = pretrained("AutoTokenizer", SOURCES[self.model])(*chosen.T.tolist(), **options)
        parts = np.array([encoded.input_ids, encoded.token_type_ids, encoded.attention_mask])
        return np.stack(np.split(parts, how_many, axis=1))


def unit(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors.astype("float64"), axis=-1, keepdims=True)


def _texts(case: Encoding, count: int, rng: np.random.Generator) -> Array:
    tokenizer = pretrained("AutoTokenizer", SOURCES[case.model])
    texts = [" ".join(rng.permutation(SENTENCES)) for _ in range(count)]
    return np.array(tokenizer(texts, truncation=True, max_length=case.tokens).input_ids)


def _images(case: Encoding, count: int, rng: np.random.Generator) -> Array:
    """Parts of scikit-learn's two photographs, scaled as this ViT expects."""
    from sklearn.datasets import load_sample_images

    photographs = np.stack(load_sample_images().images)
    parts = np.lib.stride_tricks.sliding_window_view(photographs, (224, 224), axis=(1, 2))
    chosen = parts[tuple(rng.integers(length, size=count) for length in parts.shape[:3])]
    return np.ascontiguousarray(chosen / 127.5 - 1, "float32")


def _speech(case: Encoding, count: int, rng: np.random.Generator) -> Array:
    """Spectrograms of 30 seconds each of the sentences, as espeak-ng reads them."""
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    def spoken() -> Array:
        command = ["espeak-ng", "--stdout", " ".join(rng.permutation(SENTENCES)[:10])]
        rate, samples = wavfile.read(io.BytesIO(subprocess.check_output(command)))
        return resample_poly(samples / 2**15, _SPEECH_RATE, rate)

    extract = pretrained("AutoFeatureExtractor", SOURCES[case.model])
    clips = [spoken() for _ in range(count)]
    return extract(clips, sampling_rate=_SPEECH_RATE, return_tensors="np").input_features
