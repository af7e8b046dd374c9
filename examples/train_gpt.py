"""Train a small GPT on the bytes of a text file, with NumPy and no autograd.

Its attention sees a sliding window, and each token goes to 2 of 8 experts. It prints the loss on
held-out text and a sample, and writes a plot of the loss.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from array_library import Array, positive_integer, use_utf8
from matplotlib.figure import Figure
from tqdm import trange

from xplinear import attention_vjp, indexed_linear_vjp, linear_vjp

BATCH, LEARNING_RATE, WARM_UP, BETAS = 16, 5e-3, 30, (0.9, 0.99)
BALANCE, EPSILON = 0.01, 1e-6  # the weight of the router's loss; the norms' and Adam's floor

Weights = dict[str, Array]
# From the gradient of a part's result to that of its input. It notes those of its weights.
Pullback = Callable[[Array, Weights], Array]


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    context: int = 128
    window: int = 32
    width: int = 128
    heads: int = 4
    layers: int = 2
    experts: int = 8
    chosen: int = 2
    hidden: int = 256


def initial_weights(sizes: Sizes, rng: np.random.Generator) -> Weights:
    d, experts = sizes.width, sizes.experts
    shapes: dict[str, tuple[int, ...]] = {
        "tokens": (sizes.vocabulary, d),
        "positions": (sizes.context, d),
        "head": (sizes.vocabulary, d),
    }
    for layer in range(sizes.layers):
        shapes |= {
            f"{layer}.qkv": (3 * d, d),
            f"{layer}.out": (d, d),
            f"{layer}.router": (experts, d),
            f"{layer}.up": (experts, sizes.hidden, d),
            f"{layer}.down": (experts, d, sizes.hidden),
        }
    return {name: 0.04 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def softmax(logits: Array) -> Array:
    chances = np.exp(logits - logits.max(axis=-1, keepdims=True))
    chances /= chances.sum(axis=-1, keepdims=True)
    return chances


def rms_norm(X: Array) -> tuple[Array, Callable[[Array], Array]]:
    scale = (np.vecdot(X, X)[:, None] / X.shape[1] + EPSILON) ** -0.5
    Y = X * scale

    def pullback(dY: Array) -> Array:
        """It uses dY up."""
        dY -= Y * (np.vecdot(dY, Y)[:, None] / Y.shape[1])
        dY *= scale
        return dY

    return Y, pullback


def attend(
    X: Array, weights: Weights, layer: int, sizes: Sizes, batch: int
) -> tuple[Array, Pullback]:
    """X plus the attention of its norm, for the rows of `batch` sequences."""
    heads = batch, -1, sizes.heads, sizes.width // sizes.heads
    normed, pull_norm = rms_norm(X)
    QKV, pull_qkv = linear_vjp(normed, weights[f"{layer}.qkv"])
    Q, K, V = (part.reshape(heads).swapaxes(1, 2) for part in np.split(QKV, 3, axis=1))
    A, pull_attention = attention_vjp(Q, K, V, causal=True, window=(sizes.window - 1, 0))
    # A bias of the result's shape is a residual.
    Y, pull_out = linear_vjp(A.swapaxes(1, 2).reshape(X.shape), weights[f"{layer}.out"], X)

    def pullback(dY: Array, gradients: Weights) -> Array:
        dA, gradients[f"{layer}.out"], _ = pull_out(dY, wrt=("X", "W"))
        parts = pull_attention(dA.reshape(heads).swapaxes(1, 2))[:3]
        dQKV = np.empty_like(QKV)
        for target, part in zip(np.split(dQKV, 3, axis=1), parts, strict=True):
            target.reshape(heads)[...] = part.swapaxes(1, 2)
        dnormed, gradients[f"{layer}.qkv"], _ = pull_qkv(dQKV)
        dX = pull_norm(dnormed)
        dX += dY
        return dX

    return Y, pullback


def mix(X: Array, weights: Weights, layer: int, sizes: Sizes) -> tuple[Array, float, Pullback]:
    """X plus the chosen experts' results, weighted by the router; and the router's own loss."""
    normed, pull_norm = rms_norm(X)
    logits, pull_router = linear_vjp(normed, weights[f"{layer}.router"])
    chances = softmax(logits)
    chosen = np.argsort(-chances, axis=1)[:, : sizes.chosen]
    gates = np.take_along_axis(chances, chosen, axis=1)
    up, down = weights[f"{layer}.up"], weights[f"{layer}.down"]
    H, pull_up = indexed_linear_vjp(normed[:, None, :], up, chosen, activation="gelu")
    results, pull_down = indexed_linear_vjp(H, down, chosen)
    Y = np.einsum("tk,tkd->td", gates, results)
    Y += X
    # An expert's chance costs as much as the expert is in demand, which spreads the tokens.
    demand = np.bincount(chosen.ravel(), minlength=sizes.experts) / chosen.size
    prices = (BALANCE * sizes.experts / len(X) * demand).astype(X.dtype)

    def pullback(dY: Array, gradients: Weights) -> Array:
        dH, gradients[f"{layer}.down"], _ = pull_down(gates[..., None] * dY[:, None, :])
        dnormed, gradients[f"{layer}.up"], _ = pull_up(dH)
        dchances = np.tile(prices, (len(X), 1))
        dchances[np.arange(len(X))[:, None], chosen] += np.vecdot(results, dY[:, None, :])
        dlogits = chances * (dchances - np.vecdot(dchances, chances)[:, None])
        dX, gradients[f"{layer}.router"], _ = pull_router(dlogits)
        dX += dnormed[:, 0]
        dX = pull_norm(dX)
        dX += dY
        return dX

    return Y, float(chances.sum(axis=0) @ prices), pullback


def forward(
    weights: Weights, tokens: Array, sizes: Sizes
) -> tuple[Array, float, Callable[[Array], Weights]]:
    """A row of logits for each of the (batch, length) tokens, the routers' loss, and a pullback."""
    batch, length = tokens.shape
    one_hot = np.eye(sizes.vocabulary, dtype=weights["tokens"].dtype)[tokens]
    positions = weights["positions"][:length]
    X, pull_tables = linear_vjp(one_hot, weights["tokens"], positions, layout="in_out")
    X, imbalance, pullbacks = X.reshape(-1, sizes.width), 0.0, []
    for layer in range(sizes.layers):
        X, pull_attention = attend(X, weights, layer, sizes, batch)
        X, router_loss, pull_experts = mix(X, weights, layer, sizes)
        imbalance += router_loss
        pullbacks += [pull_attention, pull_experts]
    X, pull_norm = rms_norm(X)
    logits, pull_head = linear_vjp(X, weights["head"])

    def pullback(dlogits: Array) -> Weights:
        gradients: Weights = {}
        dX, gradients["head"], _ = pull_head(dlogits)
        dX = pull_norm(dX)
        for pull in reversed(pullbacks):
            dX = pull(dX, gradients)
        dX = dX.reshape(batch, length, -1)
        _, gradients["tokens"], gradients["positions"] = pull_tables(dX, wrt=("W", "b"))
        return gradients

    return logits, imbalance, pullback


def cross_entropy(logits: Array, targets: Array) -> tuple[float, Array]:
    """The mean loss, and its gradient with respect to the logits."""
    chances, right = softmax(logits), (np.arange(targets.size), targets.ravel())
    loss = -np.log(chances[right]).mean()
    chances[right] -= 1
    chances /= targets.size
    return float(loss), chances


def loss_and_gradients(weights: Weights, passages: Array, sizes: Sizes) -> tuple[float, Weights]:
    """For passages of `sizes.context` + 1 tokens."""
    logits, imbalance, pullback = forward(weights, passages[:, :-1], sizes)
    loss, dlogits = cross_entropy(logits, passages[:, 1:])
    return loss + imbalance, pullback(dlogits)


class Adam:
    def __init__(self, weights: Weights) -> None:
        self.weights, self.steps = weights, 0
        self.moments = {name: np.zeros((2, *W.shape), W.dtype) for name, W in weights.items()}

    def step(self, gradients: Weights, rate: float) -> None:
        """It uses the gradients up."""
        self.steps += 1
        # The moments are kept as decaying sums, so that all their factors meet in two numbers.
        to_mean, to_square = ((1 - beta) / (1 - beta**self.steps) for beta in BETAS)
        for name in self.weights:
            G, (first, second) = gradients[name], self.moments[name]
            first *= BETAS[0]
            first += G
            second *= BETAS[1]
            second += np.square(G, out=G)
            np.sqrt(second, out=G)
            G += EPSILON / to_square**0.5
            np.divide(first, G, out=G)
            G *= rate * to_mean / to_square**0.5
            self.weights[name] -= G


def random_passages(text: Array, sizes: Sizes, rng: np.random.Generator) -> Array:
    starts = rng.integers(len(text) - sizes.context, size=BATCH)
    return text[starts[:, None] + np.arange(sizes.context + 1)]


def train(
    text: Array, sizes: Sizes, steps: int, rng: np.random.Generator
) -> tuple[Weights, list[float]]:
    weights, losses = initial_weights(sizes, rng), []
    optimizer, bar = Adam(weights), trange(steps, desc="training", unit="step")
    for step in bar:
        loss, gradients = loss_and_gradients(weights, random_passages(text, sizes, rng), sizes)
        optimizer.step(gradients, LEARNING_RATE * min((step + 1) / WARM_UP, 1 - step / steps))
        losses.append(loss)
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return weights, losses


def held_out_loss(weights: Weights, text: Array, sizes: Sizes, rng: np.random.Generator) -> float:
    batches = [random_passages(text, sizes, rng) for _ in range(4)]
    losses = [cross_entropy(forward(weights, p[:, :-1], sizes)[0], p[:, 1:])[0] for p in batches]
    return float(np.mean(losses))


def continued(weights: Weights, prompt: Array, sizes: Sizes, rng: np.random.Generator) -> Array:
    tokens = list(prompt)
    for _ in range(sizes.context):
        logits = forward(weights, np.array([tokens[-sizes.context :]]), sizes)[0][-1]
        tokens.append(np.argmax(logits + 0.7 * rng.gumbel(size=sizes.vocabulary)))  # a sample
    return np.array(tokens)


def read_bytes(path: Path) -> Array:
    try:
        data = np.frombuffer(path.read_bytes(), np.uint8)
    except OSError as error:
        sys.exit(f"{path} cannot be read: {error.strerror}.")
    if len(data) < (least := 2 * (Sizes.context + 1)):
        sys.exit(
            f"{path} has {len(data)} bytes, but a passage to train on and one to hold out take "
            f"{least}. Pass a longer text: a few hundred kilobytes work well."
        )
    return data


def plot(losses: list[float], held_out: float, path: Path) -> None:
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, linewidth=1, label="training")
    axes.plot(len(losses), held_out, "o", label="held out")
    axes.set(title="Training a small GPT", xlabel="step", ylabel="loss, in nats a byte")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    use_utf8()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a text file, in any language and encoding")
    add("--steps", type=positive_integer, default=400, help="batches (default: %(default)s)")
    add("--output", type=Path, default="results", help="folder to write to (default: %(default)s)")
    options = parser.parse_args()
    alphabet, text = np.unique(read_bytes(options.text), return_inverse=True)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"--output {options.output} cannot be made a folder: {error.strerror}.")

    sizes, rng = Sizes(len(alphabet)), np.random.default_rng(0)
    seen, unseen = np.split(text, [-max(len(text) // 10, sizes.context + 1)])
    weights, losses = train(seen, sizes, options.steps, rng)
    held_out = held_out_loss(weights, unseen, sizes, rng)
    print(f"held-out loss: {held_out:.3f} nats a byte")
    sample = alphabet[continued(weights, unseen[: sizes.window], sizes, rng)]
    print(f"sample: {sample.tobytes().decode(errors='replace')!r}")
    picture = options.output / "gpt_loss.png"
    plot(losses, held_out, picture)
    print(f"wrote {picture}")


if __name__ == "__main__":
    main()
