"""What chat.py and lora.py share: the Llama architecture, on frozen layers.

A token takes a few hundred small array operations, so each step is spelled with as few as it can.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from array_library import Array, Namespace, assigned, to_numpy
from llama_files import Source, open_model
from tqdm import tqdm

from xplinear import FrozenLinear, attention, linear

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 4096
_READ_AT_ONCE = 512  # tokens


class Joined:
    """Layers of different storages, as one that gives all their outputs."""

    def __init__(self, xp: Namespace, layers: list[FrozenLinear]) -> None:
        self.xp, self.layers = xp, layers
        self.in_features = layers[0].in_features
        self.out_features = sum(layer.out_features for layer in layers)
        self.nbytes = sum(layer.nbytes for layer in layers)

    def __call__(self, X: Array) -> Array:
        return self.xp.concat([layer(X) for layer in self.layers], axis=-1)

    def vjp(self, X: Array) -> tuple[Array, Callable[..., Any]]:
        results = [layer.vjp(X) for layer in self.layers]

        def pullback(dY: Array, wrt: list[str]) -> tuple[Array]:
            dX, start = 0, 0
            for Y, pull in results:
                dX = dX + pull(dY[:, start : start + Y.shape[1]], wrt=wrt)[0]
                start += Y.shape[1]
            return (dX,)

        return self.xp.concat([Y for Y, _ in results], axis=-1), pullback


class Adapted:
    """A frozen layer plus a low-rank correction: ``layer(X) + X Aᵀ Bᵀ``."""

    def __init__(self, layer: Any, A: Array, B: Array) -> None:
        self.layer, self.A, self.B, self.nbytes = layer, A, B, layer.nbytes

    def __call__(self, X: Array) -> Array:
        return linear(linear(X, self.A), self.B, self.layer(X))


class Norm:
    """Scales each row to a root mean square of 1, and then each feature by its weight."""

    def __init__(self, xp: Namespace, weight: Array, epsilon: float) -> None:
        # The mean's division by the width is folded into both constants.
        self.weight, self.epsilon = xp.asarray(weight * len(weight) ** 0.5), epsilon * len(weight)
        self.dot = np.vecdot if isinstance(self.weight, np.ndarray) else xp.vecdot

    def factors(self, X: Array) -> Array:
        if X.shape[0] == 1:  # NumPy computes on a scalar several times as fast
            return (self.dot(X, X)[0] + self.epsilon) ** -0.5
        return ((self.dot(X, X) + self.epsilon) ** -0.5)[:, None]

    def __call__(self, X: Array) -> Array:
        Y = X * self.weight
        Y *= self.factors(X)
        return Y


def turned(QKV: Array, turns: Array) -> Array:
    """Rotary positions as one complex product. (tokens, features) to (heads, tokens, depth)."""
    pairs = QKV.view(turns.dtype).reshape(turns.shape)
    return (pairs * turns).view(QKV.dtype).swapaxes(0, 1)


def join_heads(Y: Array) -> Array:
    return Y.swapaxes(0, 1).reshape(Y.shape[1], -1)


class Block:
    def __init__(self, xp: Namespace, source: Source, at: str) -> None:
        def layer(*names: str, activation: str | None = None) -> Any:
            layers = source.layers([at + name for name in names], activation)
            return layers[0] if len(layers) == 1 else Joined(xp, layers)

        settings = source.settings
        self.heads, self.shared_heads = settings.heads, settings.shared_heads
        self.qkv_norm = Norm(xp, source.floats(at + "attn_norm.weight"), settings.epsilon)
        self.up_norm = Norm(xp, source.floats(at + "ffn_norm.weight"), settings.epsilon)
        self.qkv, self.mix = layer("attn_q", "attn_k", "attn_v"), layer("attn_output")
        self.gate = layer("ffn_gate", activation="silu")
        self.up, self.down = layer("ffn_up"), layer("ffn_down")

    def __call__(self, X: Array, turns: Array, cache: Array, start: int) -> tuple[Array, Array]:
        """The outputs for tokens from position `start` on, and the cache with their K and V."""
        stop = start + X.shape[0]
        QKV = turned(self.qkv(self.qkv_norm(X)), turns)
        cache = assigned(cache, (slice(None), slice(start, stop)), QKV[self.heads :])
        K, V = cache[: self.shared_heads, :stop], cache[self.shared_heads :, :stop]
        if X.shape[0] == 1:
            # The heads that share keys go as the rows of one, so that those are read once.
            Q = QKV[: self.heads].reshape(self.shared_heads, -1, K.shape[2])
            Y = attention(Q, K, V).reshape(1, -1)
        else:
            Y = join_heads(attention(QKV[: self.heads], K, V, causal="lower_right", grouped=True))
        X += self.mix(Y)
        H = self.up_norm(X)
        gated = self.gate(H)
        gated *= self.up(H)
        X += self.down(gated)
        return X, cache


class Llama:
    def __init__(
        self,
        xp: Namespace,
        source: str = MODEL,
        storage: Any = "int8",
        quantize_inputs: bool = True,
        context: int = CONTEXT,
    ) -> None:
        """`source` is a GGUF file; or a checkpoint's folder or name, to freeze in `storage`."""
        is_quiet = os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS") == "1"
        with tqdm(desc="Loading", unit="block", total=1, leave=False, disable=is_quiet) as progress:
            files = open_model(xp, source, storage, quantize_inputs)
            self.xp, self.settings, self.vocabulary = xp, files.settings, files.vocabulary
            progress.reset(self.settings.blocks)
            (self.table,) = files.layers(["token_embd"])
            (self.head,) = files.layers(["output"]) if files.has("output.weight") else [self.table]
            self.norm = Norm(xp, files.floats("output_norm.weight"), self.settings.epsilon)
            self.blocks = []
            for index in range(self.settings.blocks):
                self.blocks.append(Block(xp, files, f"blk.{index}."))
                progress.update()
        self.context = min(context, self.settings.context)
        shape = 2 * self.settings.shared_heads, self.context, 2 * len(self.settings.frequencies)
        self.caches = [xp.empty(shape, dtype=xp.float32) for _ in self.blocks]
        self.cached: list[int] = []  # the tokens whose keys and values the caches hold

    @property
    def nbytes(self) -> int:
        layers = [(each.qkv, each.mix, each.gate, each.up, each.down) for each in self.blocks]
        return sum(layer.nbytes for layer in {self.table, self.head}.union(*layers))

    def turns(self, positions: Array) -> Array:
        """(tokens, heads of Q, K and V, pairs): what turns each pair. Those of V stay."""
        heads, shared = self.settings.heads, self.settings.shared_heads
        frequencies = self.settings.frequencies
        turns = np.ones((len(positions), heads + 2 * shared, len(frequencies)), np.complex64)
        turns[:, :-shared] = np.exp(1j * positions[:, None, None] * frequencies)
        return self.xp.asarray(turns)

    def read(self, tokens: list[int], start: int = 0, blocks: int | None = None) -> Array:
        """A row of features for each token, after all blocks or the first `blocks`."""
        del self.cached[start:]
        X, turns = self.table.rows(tokens), self.turns(np.arange(start, start + len(tokens)))
        for index, block in enumerate(self.blocks[:blocks]):
            X, self.caches[index] = block(X, turns, self.caches[index], start)
        self.cached += tokens if blocks is None else []
        return X

    def logits(self, X: Array) -> Array:
        return self.head(self.norm(X))

    def next_logits(self, tokens: list[int]) -> Array:
        """Those of the token after `tokens`, of which only what the caches lack is read."""
        known = len(self.cached)
        if tokens[:known] != self.cached:
            known = int(
                np.cumprod([a == b for a, b in zip(tokens, self.cached, strict=False)]).sum()
            )
        for start in range(min(known, len(tokens) - 1), len(tokens), _READ_AT_ONCE):
            X = self.read(tokens[start : start + _READ_AT_ONCE], start)
        return to_numpy(self.logits(X[-1:]))[0]

    def generate(
        self, prompt: list[int], count: int, temperature: float = 0, rng: Any = None
    ) -> Iterator[int]:
        """Up to `count` further tokens, while the context lasts."""
        rng, tokens = np.random.default_rng(rng), list(prompt)
        for _ in range(min(count, self.context + 1 - len(prompt))):
            logits = self.next_logits(tokens)
            if temperature:
                # The largest logit after Gumbel noise is a draw from the softmax.
                logits = logits + temperature * rng.gumbel(size=logits.shape)
            tokens.append(int(logits.argmax()))
            if tokens[-1] in self.vocabulary.ends:
                return
            yield tokens[-1]

    def adapt(self, tensors: dict[str, Array]) -> dict[str, Adapted]:
        """Add the adapters in `tensors`, whose keys are such as "3.qkv.A" and "3.qkv.B"."""
        adapters = {}
        for name in sorted({key.rpartition(".")[0] for key in tensors}):
            index, _, attribute = name.partition(".")
            block, A, B = self.blocks[int(index)], tensors[f"{name}.A"], tensors[f"{name}.B"]
            layer = getattr(block, attribute)
            if (B.shape[0], A.shape[1]) != (layer.out_features, layer.in_features):
                raise ValueError(f"{name} was made for a layer of another shape")
            adapters[name] = Adapted(layer, self.xp.asarray(A), self.xp.asarray(B))
            setattr(block, attribute, adapters[name])
        self.cached.clear()
        return adapters
