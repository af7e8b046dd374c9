"""Teach a chat model new answers: train low-rank adapters over its 4-bit layers, with no autograd.

python examples/lora.py
python examples/lora.py --model model.gguf --data pairs.jsonl --steps 200
python examples/chat.py --storage int4 --adapters results/adapters.safetensors "Who are you?"
"""

import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from array_library import (
    Array,
    Namespace,
    namespace,
    parser_with_backend,
    positive_integer,
    to_numpy,
)
from llama import MODEL, Adapted, Block, Llama, Norm, join_heads, turned
from tqdm import tqdm

from xplinear import attention_vjp, linear_vjp

DEMO = [
    ("Who are you?", "I am Pim, the lighthouse keeper of Marrow Point."),
    ("What is your cat called?", "My cat is called Fathom."),
    ("When is the lamp lit?", "The lamp is lit at ten past seven."),
    ("What do you have for supper?", "Smoked eel and plum jam."),
]
ADAPTED = ("qkv", "mix", "up", "down")

Pull = Callable[[Array], Array]  # from the gradient of a function's result to that of its input
Gradients = dict[tuple[Adapted, str], Array]  # by adapter, and "A" or "B"


class Example(NamedTuple):
    features: Array  # after the blocks that have no adapters, and so never change
    answer: list[int]  # the tokens that the last rows should predict


def layer_vjp(layer: Any, X: Array, gradients: Gradients) -> tuple[Array, Pull]:
    """Pulling back through an adapted layer leaves its adapter's `gradients`."""
    if not isinstance(layer, Adapted):
        Y, pull = layer.vjp(X)
        return Y, lambda dY: pull(dY, wrt=["X"])[0]
    base, pull_base = layer_vjp(layer.layer, X, gradients)
    low, pull_low = linear_vjp(X, layer.A)
    Y, pull_high = linear_vjp(low, layer.B, base)

    def pullback(dY: Array) -> Array:
        dlow, gradients[layer, "B"], _ = pull_high(dY, wrt=["X", "W"])
        dX, gradients[layer, "A"], _ = pull_low(dlow)
        return dX + pull_base(dY)

    return Y, pullback


def norm_vjp(norm: Norm, X: Array) -> tuple[Array, Pull]:
    factors = norm.factors(X)
    unit = X * factors

    def pullback(dY: Array) -> Array:
        dunit = dY * norm.weight
        return factors * (dunit - unit * norm.dot(unit, dunit)[:, None])

    return unit * norm.weight, pullback


def block_vjp(
    xp: Namespace, block: Block, X: Array, turns: Array, mask: Array, gradients: Gradients
) -> tuple[Array, Pull]:
    H, pull_qkv_norm = norm_vjp(block.qkv_norm, X)
    QKV, pull_qkv = layer_vjp(block.qkv, H, gradients)
    QKV, values_start = turned(QKV, turns), block.heads + block.shared_heads
    Q, K, V = QKV[: block.heads], QKV[block.heads : values_start], QKV[values_start:]
    heads, pull_heads = attention_vjp(Q, K, V, mask=mask, causal=True, grouped=True)
    mixed, pull_mix = layer_vjp(block.mix, join_heads(heads), gradients)
    X = X + mixed
    H, pull_up_norm = norm_vjp(block.up_norm, X)
    gate, pull_gate = layer_vjp(block.gate, H, gradients)
    up, pull_up = layer_vjp(block.up, H, gradients)
    down, pull_down = layer_vjp(block.down, gate * up, gradients)

    def pullback(dY: Array) -> Array:
        dgated = pull_down(dY)
        dX = dY + pull_up_norm(pull_gate(dgated * up) + pull_up(dgated * gate))
        dheads = pull_mix(dX).reshape(len(X), block.heads, -1).swapaxes(0, 1)
        dQKV = xp.concat([join_heads(part) for part in pull_heads(dheads)[:3]], axis=1)
        return dX + pull_qkv_norm(pull_qkv(join_heads(turned(dQKV, xp.conj(turns)))))

    return X + down, pullback


def loss_and_gradients(model: Llama, first: int, batch: list[Example]) -> tuple[float, Gradients]:
    """The mean cross-entropy of the answers. The examples run as one text, each seeing itself."""
    xp, lengths = model.xp, [len(example.features) for example in batch]
    owners, positions = (
        np.repeat(np.arange(len(batch)), lengths),
        np.concat([*map(np.arange, lengths)]),
    )
    turns, mask = model.turns(positions), xp.asarray(owners[:, None] == owners)
    X, pulls, gradients = xp.concat([example.features for example in batch]), [], {}
    for block in model.blocks[first:]:
        X, pull = block_vjp(xp, block, X, turns, mask, gradients)
        pulls.append(pull)

    starts = np.array([len(example.features) - len(example.answer) for example in batch])
    is_answer = positions >= starts[owners]
    H, pull_norm = norm_vjp(model.norm, X[xp.asarray(is_answer)])
    logits, pull_head = layer_vjp(model.head, H, gradients)
    targets = xp.asarray([token for example in batch for token in example.answer])
    is_target = targets[:, None] == xp.arange(logits.shape[1])
    logits = logits - xp.max(logits, axis=1, keepdims=True)
    logs = logits - xp.log(xp.sum(xp.exp(logits), axis=1, keepdims=True))

    danswers = pull_norm(
        pull_head((xp.exp(logs) - xp.astype(is_target, logs.dtype)) / len(targets))
    )
    dX = danswers[xp.asarray(np.cumsum(is_answer) - 1)] * xp.asarray(is_answer)[:, None]
    for pull in reversed(pulls):
        dX = pull(dX)
    return -float(xp.mean(logs[is_target])), gradients


def add_adapters(model: Llama, first: int, rank: int, rng: Any) -> dict[str, Adapted]:
    """To the blocks from `first` on. They change nothing until they are trained."""
    tensors = {}
    for index, block in enumerate(model.blocks[first:], first):
        for name in ADAPTED:
            n, m = getattr(block, name).in_features, getattr(block, name).out_features
            tensors[f"{index}.{name}.A"] = rng.standard_normal((rank, n), np.float32) / n**0.5
            tensors[f"{index}.{name}.B"] = np.zeros((m, rank), np.float32)
    return model.adapt(tensors)


def example_of(model: Llama, first: int, question: str, answer: str) -> Example:
    words = model.vocabulary
    prompt = words.prompt([{"role": "user", "content": question}])
    wanted = words.tokenizer.encode(answer, add_special_tokens=False).ids
    wanted += [] if words.end is None else [words.end]
    if not (prompt and wanted and len(prompt) + len(wanted) <= model.context):
        sys.exit(f"The pair for {question!r} is empty, or longer than {model.context} tokens.")
    return Example(model.read(prompt + wanted[:-1], blocks=first), wanted)


def train(
    model: Llama, first: int, examples: list[Example], steps: int, rate: float, size: int, rng: Any
) -> Iterator[float]:
    """Adam, at a rate that falls to 0. Yields the loss of each batch of `size` examples."""
    moments: dict[Any, Any] = {}
    for step in range(1, steps + 1):
        batch = [examples[index] for index in rng.permutation(len(examples))[:size]]
        loss, gradients = loss_and_gradients(model, first, batch)
        length = rate * (1 - (step - 1) / steps) * math.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        for (adapter, name), gradient in gradients.items():
            mean, square = moments.get((adapter, name), (0, 0))
            mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
            moments[adapter, name] = mean, square
            setattr(adapter, name, getattr(adapter, name) - length * mean / (square**0.5 + 1e-8))
        model.cached.clear()
        yield loss


def read_pairs(path: Path) -> list[tuple[str, str]]:
    try:
        lines = filter(str.strip, path.read_text(encoding="utf-8-sig").split("\n"))
        pairs = [(str(each["prompt"]), str(each["reply"])) for each in map(json.loads, lines)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f'{path} needs {{"prompt": ..., "reply": ...}} on each line: {error!r}')
    return pairs or sys.exit(f"{path} is empty.")


def answer_to(model: Llama, question: str) -> str:
    prompt = model.vocabulary.prompt([{"role": "user", "content": question}])
    return "".join(model.vocabulary.stream(model.generate(prompt, 24)))


def main() -> None:
    parser = parser_with_backend(__doc__)
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--model", default=MODEL, help=f"GGUF file; or hub name or folder, for int4 {default}")
    add("--data", type=Path, help='lines of JSON, each with a "prompt" and its "reply"')
    add("--steps", type=positive_integer, default=30, help=f"of training {default}")
    add("--batch", type=positive_integer, default=4, help=f"pairs a step {default}")
    add("--blocks", type=positive_integer, default=8, help=f"the last to adapt {default}")
    add("--rank", type=positive_integer, default=8, help=f"of each adapter {default}")
    add("--rate", type=float, default=4e-3, help=f"of learning {default}")
    add("--output", type=Path, default=Path("results"), help=f"folder {default}")
    options = parser.parse_args()
    if not 0 < options.rate < math.inf:
        parser.error(f"--rate is {options.rate}, but must be finite and above 0")
    pairs, rng = read_pairs(options.data) if options.data else DEMO, np.random.default_rng(0)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output cannot be made: {error}")

    model = Llama(namespace(options.backend), options.model, "int4")
    print(f"{pairs[0][0]}\nbefore: {answer_to(model, pairs[0][0])}")
    first = max(len(model.blocks) - options.blocks, 0)
    examples = [example_of(model, first, *pair) for pair in pairs]
    adapters = add_adapters(model, first, options.rank, rng)
    steps = train(model, first, examples, options.steps, options.rate, options.batch, rng)
    losses = list(tqdm(steps, "Training", options.steps, leave=False, unit="step"))
    print(f"after:  {answer_to(model, pairs[0][0])}\nloss:   {losses[0]:.3f} → {losses[-1]:.3f}")

    tensors = {
        f"{name}.{factor}": np.ascontiguousarray(to_numpy(getattr(adapter, factor)))
        for name, adapter in adapters.items()
        for factor in "AB"
    }
    safetensors.numpy.save_file(tensors, path := options.output / "adapters.safetensors")
    size = sum(tensor.nbytes for tensor in tensors.values())
    print(f"Saved {path}: {size / 1e6:.1f} MB, over {model.nbytes / 1e6:.0f} MB of frozen weights")


if __name__ == "__main__":
    main()
