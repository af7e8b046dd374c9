"""Continue a text with GPT-2, streamed token by token from a key-value cache.

python examples/generate.py "The best way to learn linear algebra is"
python examples/generate.py "Once upon a time" --temperature 0.8 --storage int8
"""

import math
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
from array_library import (
    Array,
    Namespace,
    assigned,
    namespace,
    parser_with_backend,
    positive_integer,
    to_numpy,
)
from pretrained import Checkpoint, LayerNorm, join_heads, split_heads
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from xplinear import Linear, attention

MODEL = "distilbert/distilgpt2"
DEMO = "The best way to learn linear algebra is"

Storage = Literal["float16", "bfloat16", "int8", "int8_rotated", "int4"] | None


class Block:
    def __init__(
        self,
        xp: Namespace,
        checkpoint: Checkpoint,
        tensors: dict[str, Array],
        at: str,
        storage: Storage,
    ) -> None:
        self.xp, self.heads = xp, checkpoint.config["n_head"]
        epsilon = checkpoint.config["layer_norm_epsilon"]
        self.qkv_norm = LayerNorm(xp, tensors, at + "ln_1.", epsilon)
        self.up_norm = LayerNorm(xp, tensors, at + "ln_2.", epsilon)
        activations = {
            "attn.c_attn.": None,
            "attn.c_proj.": None,
            "mlp.c_fc.": checkpoint.activation("activation_function"),
            "mlp.c_proj.": None,
        }
        # GPT-2 stores its weights as (inputs, outputs).
        self.layers = [
            Linear.from_state_dict(tensors, at + name, activation=f, layout="in_out").freeze(
                storage
            )
            for name, f in activations.items()
        ]

    def __call__(self, X: Array, cache: Array, start: int) -> tuple[Array, Array]:
        """The outputs for tokens from position `start` on, and the cache with their K and V."""
        qkv, mix, up, down = self.layers
        stop = start + X.shape[1]
        QKV = split_heads(self.xp, qkv(self.qkv_norm(X)), self.heads)
        cache = assigned(cache, np.s_[..., start:stop, :], QKV[1:])
        K, V = cache[0, ..., :stop, :], cache[1, ..., :stop, :]
        X += mix(join_heads(self.xp, attention(QKV[0], K, V, causal="lower_right")))
        X += down(up(self.up_norm(X)))
        return X, cache


class GPT2:
    def __init__(self, xp: Namespace, source: str = MODEL, storage: Storage = None) -> None:
        checkpoint = Checkpoint(source)
        checkpoint.require(
            model_type="gpt2", scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False
        )
        config, tensors = checkpoint.config, checkpoint.tensors(xp, "transformer.")
        self.xp, self.tokenizer, self.end = xp, checkpoint.tokenizer, config["eos_token_id"]
        self.words, self.positions = tensors["wte.weight"], tensors["wpe.weight"]
        self.context, self.width = self.positions.shape
        self.blocks = [
            Block(xp, checkpoint, tensors, f"h.{index}.", storage)
            for index in range(config["n_layer"])
        ]
        self.norm = LayerNorm(xp, tensors, "ln_f.", config["layer_norm_epsilon"])
        self.head = Linear(tensors.get("lm_head.weight", self.words)).freeze(storage)

    @property
    def frozen_bytes(self) -> int:
        return self.head.nbytes + sum(f.nbytes for block in self.blocks for f in block.layers)

    def new_caches(self, length: int) -> list[Array]:
        """For each block, room for the K and V of `length` tokens."""
        heads = self.blocks[0].heads
        shape = (2, 1, heads, length, self.width // heads)
        return [self.xp.empty(shape, dtype=self.words.dtype) for _ in self.blocks]

    def read(self, tokens: list[int], caches: list[Array], start: int = 0) -> Array:
        """One row of features a token, which `head` turns into logits. Updates `caches`."""
        X = self.words[self.xp.asarray([tokens])] + self.positions[start : start + len(tokens), :]
        for index, block in enumerate(self.blocks):
            X, caches[index] = block(X, caches[index], start)
        return self.norm(X[0])

    def generate(
        self, prompt: list[int], count: int, temperature: float = 0, seed: int | None = None
    ) -> Iterator[int]:
        """Up to `count` further tokens. An empty prompt starts a new text."""
        rng, tokens = np.random.default_rng(seed), list(prompt or [self.end])
        caches = self.new_caches(min(len(tokens) + count, self.context))
        unread, start = tokens[-self.context :], 0
        for _ in range(count):
            if start == self.context:
                # Positions are absolute, so the cache cannot slide: read the last half afresh.
                unread, start = tokens[-self.context // 2 :], 0
            logits = to_numpy(self.head(self.read(unread, caches, start)[-1, :]))
            if temperature:
                # The largest logit after Gumbel noise is a draw from the softmax.
                logits = logits + temperature * rng.gumbel(size=logits.shape)
            token = int(logits.argmax())
            if token == self.end:
                return
            yield token
            tokens.append(token)
            unread, start = [token], start + len(unread)


def stream_text(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    """A piece of text for each token: empty while a character's bytes are incomplete."""
    stream = DecodeStream()
    for token in tokens:
        yield stream.step(tokenizer, token) or ""


def main() -> None:
    parser = parser_with_backend(__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", default=DEMO, help="the text to continue")
    add("--tokens", type=positive_integer, default=50, help="most to add (default: %(default)s)")
    add("--temperature", type=float, default=0, help="0, the default, takes the likeliest token")
    add("--seed", type=int, help="makes sampling repeatable")
    add(
        "--storage",
        choices=["float32", "float16", "bfloat16", "int8", "int8_rotated", "int4"],
        default="float32",
        help="how the layers keep their weights (default: %(default)s)",
    )
    add("--model", default=MODEL, help="hub name or folder (default: %(default)s)")
    options = parser.parse_args()
    for name in ("temperature", "seed"):
        if not 0 <= (value := getattr(options, name) or 0) < math.inf:
            parser.error(f"--{name} is {value}, but must be finite and 0 or more")

    storage = None if options.storage == "float32" else options.storage
    model = GPT2(namespace(options.backend), options.model, storage)
    prompt = model.tokenizer.encode(options.prompt).ids
    if len(prompt) + options.tokens > model.context + 1:
        note = f"The model sees at most {model.context} tokens, and forgets the text before them."
        print(note, file=sys.stderr)
    print(options.prompt, end="", flush=True)
    tokens = model.generate(prompt, options.tokens, options.temperature, options.seed)
    count, start = 0, time.perf_counter()
    for piece in stream_text(model.tokenizer, tokens):
        print(piece, end="", flush=True)
        count += 1
    rate, megabytes = count / (time.perf_counter() - start), model.frozen_bytes / 1e6
    print(flush=True)
    print(f"[{count} tokens, {rate:.1f} a second; layers: {megabytes:.0f} MB]", file=sys.stderr)


if __name__ == "__main__":
    main()
