"""A first look at xplinear: the formula, a refusal, and the speed on this machine."""

import time
from collections.abc import Callable

import numpy as np
from array_library import Array, Namespace, namespace, parser_with_backend

from xplinear import explain, linear


def random_layer(xp: Namespace, d: int, n: int, m: int) -> list[Array]:
    """X, W and b for d samples with n inputs and m outputs."""
    rng = np.random.default_rng(0)
    return [xp.asarray(rng.standard_normal(shape, np.float32)) for shape in ((d, n), (m, n), (m,))]


def show_formula(xp: Namespace) -> None:
    X, W, b = random_layer(xp, 8, 3, 5)
    paper = xp.stack([W @ x + b for x in xp.unstack(X)])
    difference = float(xp.max(xp.abs(linear(X, W, b) - paper)))
    print("1. A paper's y = W x + b, one sample at a time, beside linear(X, W, b)\n")
    print(explain(X, W, b))
    print(f"largest difference: {difference:.1e}")


def show_refusal(xp: Namespace) -> None:
    X, W, b = random_layer(xp, 5, 3, 5)
    print("\n2. A column bias, which X @ W.T + b would silently add along the wrong axis\n")
    try:
        linear(X, W, b[:, None])
    except ValueError as error:
        print(f"ValueError: {error}")


def best_microseconds(function: Callable[..., Array], operands: list[Array]) -> float:
    times: list[float] = []
    # Long enough for the other contender's threads to fall asleep.
    deadline = time.perf_counter() + 0.4
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        float(function(*operands)[0, 0])  # reading a value waits for a GPU or for JAX
        times.append(time.perf_counter() - start)
    return min(times) * 1e6


def show_speed(xp: Namespace) -> None:
    print("\n3. Best time of a float32 layer with 768 inputs and 3072 outputs\n")
    print(f"{'rows':>4}  {'X @ W.T + b':>12}  {'linear':>12}  {'speed-up':>8}  route")
    for rows in (1, 4, 16, 128):
        operands = random_layer(xp, rows, 768, 3072)
        plain = best_microseconds(lambda X, W, b: X @ W.T + b, operands)
        ours = best_microseconds(linear, operands)
        route = explain(*operands).route
        print(f"{rows:4}  {plain:9.0f} µs  {ours:9.0f} µs  {plain / ours:7.1f}x  {route}")


def main() -> None:
    xp = namespace(parser_with_backend(__doc__).parse_args().backend)
    show_formula(xp)
    show_refusal(xp)
    show_speed(xp)


if __name__ == "__main__":
    main()
