"""Train a 64-128-10 network on scikit-learn's 8x8 digits, with no autograd.

Writes a plot of the loss, and weights that torch loads into
nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), for pixels divided by 16.
"""

import sys
from pathlib import Path

import numpy as np
from array_library import (
    Array,
    Namespace,
    namespace,
    parser_with_backend,
    positive_integer,
    to_numpy,
)
from matplotlib.figure import Figure
from safetensors.numpy import save_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from xplinear import Linear, linear_vjp

BATCH, LEARNING_RATE = 32, 0.3


def split_digits() -> list[Array]:
    """Training images, held-out images, training labels and held-out labels."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32)
    return list(train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0))


def cross_entropy(xp: Namespace, logits: Array, one_hot: Array) -> tuple[Array, Array]:
    """The mean loss, and its gradient with respect to the logits."""
    shifted = logits - xp.max(logits, axis=1, keepdims=True)
    log_p = shifted - xp.log(xp.sum(xp.exp(shifted), axis=1, keepdims=True))
    return -xp.sum(one_hot * log_p) / len(logits), (xp.exp(log_p) - one_hot) / len(logits)


def descend(xp: Namespace, hidden: Linear, output: Linear, X: Array, one_hot: Array) -> float:
    """One step of gradient descent; returns the loss before it."""
    H, pull_hidden = linear_vjp(X, hidden.weight, hidden.bias, activation=hidden.activation)
    logits, pull_output = linear_vjp(H, output.weight, output.bias)
    loss, dlogits = cross_entropy(xp, logits, one_hot)
    # A pullback reads the weights that it was given, so both run before any update.
    dH, *output_gradients = pull_output(dlogits)
    _, *hidden_gradients = pull_hidden(dH, wrt=("W", "b"))
    for layer, (dW, db) in ((hidden, hidden_gradients), (output, output_gradients)):
        layer.weight -= LEARNING_RATE * dW
        layer.bias -= LEARNING_RATE * db
    return float(loss)


def train(
    xp: Namespace, images: Array, labels: Array, epochs: int
) -> tuple[Linear, Linear, list[float]]:
    """The two layers, and each epoch's mean loss."""
    rng, like = np.random.default_rng(0), xp.asarray(images)
    hidden = Linear.init(64, 128, activation="relu", like=like, rng=rng)
    output = Linear.init(128, 10, like=like, rng=rng)
    one_hot, losses = np.eye(10, dtype=np.float32)[labels], []
    for epoch in range(1, epochs + 1):
        batches = np.array_split(rng.permutation(len(images)), len(images) // BATCH)
        steps = [
            descend(xp, hidden, output, xp.asarray(images[rows]), xp.asarray(one_hot[rows]))
            for rows in batches
        ]
        losses.append(sum(steps) / len(steps))
        print(f"epoch {epoch:3}  loss {losses[-1]:.4f}")
    return hidden, output, losses


def plot(losses: list[float], path: Path) -> None:
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.semilogy(range(1, len(losses) + 1), losses, marker=".")
    axes.set(title="Training a 64-128-10 network on digits", xlabel="epoch", ylabel="cross-entropy")
    figure.savefig(path)


def main() -> None:
    parser = parser_with_backend(__doc__)
    add = parser.add_argument
    add("--epochs", type=positive_integer, default=30, help="passes (default: %(default)s)")
    add("--output", type=Path, default="results", help="folder to write to (default: %(default)s)")
    options = parser.parse_args()
    xp = namespace(options.backend)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"--output {options.output} cannot be made a folder: {error.strerror}.")

    images, held_out_images, labels, held_out_labels = split_digits()
    hidden, output, losses = train(xp, images, labels, options.epochs)
    predictions = to_numpy(output(hidden(xp.asarray(held_out_images)))).argmax(axis=1)
    print(f"held-out accuracy: {np.mean(predictions == held_out_labels):.1%}")

    weights, picture = options.output / "digits.safetensors", options.output / "digits_loss.png"
    # torch.nn.Sequential names its layers by position, and the ReLU is number 1.
    tensors = hidden.state_dict("0.") | output.state_dict("2.")
    save_file({name: to_numpy(tensor) for name, tensor in tensors.items()}, weights)
    plot(losses, picture)
    print(f"wrote {weights} and {picture}")


if __name__ == "__main__":
    main()
