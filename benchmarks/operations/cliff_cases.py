"""Odd shapes, dtypes and specs, each with its plain spelling."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xplinear import Linear, einlinear, indexed_linear, linear

_RANDOM = np.random.default_rng(0)


class Pair(NamedTuple):
    name: str
    ours: Callable[[], Any]
    plain: Callable[[], Any]
    allowed: float = 1.5
    tolerance: float = 1e-4  # of the results' difference, over their largest entry


def _array(*shape: int, dtype: str = "float32") -> Any:
    return ((_RANDOM.random(shape, np.float32) - 0.5) * 8).astype(dtype)


def _product(X: Any, W: Any) -> Any:
    return X @ W.T


# (rows, inputs, outputs)
_SHAPES = [
    *itertools.product((100, 20000), (1, 4, 20, 70), (1, 3, 9)),
    *itertools.product((1, 7, 400), (1536,), (1, 2, 4, 7, 17)),
    *itertools.product((1, 5, 100), (1, 3, 20), (3001,)),
    *[(1, 100003, 1), (3, 100003, 3), (40, 40, 40), (33, 257, 129), (2000, 300, 1)],
]


def shapes() -> Iterator[Pair]:
    for (rows, n, m), dtype in itertools.product(_SHAPES, ("float32", "float64")):
        X, W = _array(rows, n, dtype=dtype), _array(m, n, dtype=dtype)
        name = f"{dtype} {rows} x {n} -> {m}"
        yield Pair(name, partial(linear, X, W), partial(_product, X, W))
        yield Pair(f"{name}, frozen", partial(Linear(W).freeze(), X), partial(_product, X, W))


def layouts() -> Iterator[Pair]:
    views = {"by columns": np.asfortranarray, "every other": lambda a: a.repeat(2, 1)[:, ::2]}
    sizes = (1, 700, 700), (2000, 300, 1), (20000, 6, 2), (400, 1536, 3), (100, 100, 100)
    for (rows, n, m), (view, turn) in itertools.product(sizes, views.items()):
        X, W = _array(rows, n), _array(m, n)
        for which, operands in (("X", (turn(X), W)), ("W", (X, turn(W)))):
            name = f"{rows} x {n} -> {m}, {which} {view}"
            yield Pair(name, partial(linear, *operands), partial(_product, *operands))


def dtypes() -> Iterator[Pair]:
    mixes = [(name, name) for name in ("float16", "int32", "int64", "complex64")]
    mixes += [("float32", "float64"), ("float64", "float32"), ("int16", "float32")]
    sizes = (1, 300, 300), (100, 20, 3), (20000, 4, 1), (64, 64, 64)
    for (rows, n, m), (x_dtype, w_dtype) in itertools.product(sizes, mixes):
        X, W = _array(rows, n, dtype=x_dtype), _array(m, n, dtype=w_dtype)
        name = f"{x_dtype} by {w_dtype}, {rows} x {n} -> {m}"
        yield Pair(name, partial(linear, X, W), partial(_product, X, W), tolerance=2e-3)


def narrow() -> Iterator[Pair]:
    X = _array(400, 1536)
    for storage, m in itertools.product((None, "bfloat16", "int8", "int4"), (1, 2, 3, 4)):
        layer = Linear(_array(m, 1536)).freeze(storage)
        name = f"{storage} 400 x 1536 -> {m}"
        yield Pair(name, partial(layer, X), partial(_product, X, layer.thaw().weight))


_SPECS = [
    ("bld,d->bld", {"b": 16, "l": 128, "d": 256}),
    ("bld,l->bld", {"b": 16, "l": 128, "d": 256}),
    ("bld,bl->dlb", {"b": 16, "l": 128, "d": 64}),
    ("bj,bj->bj", {"b": 200000, "j": 8}),
    ("bi,bj->bij", {"b": 20000, "i": 4, "j": 5}),
    ("i,j->ij", {"i": 700, "j": 700}),
    *[("bj,bj->b", {"b": 1600000 // j, "j": j}) for j in (8, 64, 256, 2000)],
    *[("jb,jb->b", {"b": 1600000 // j, "j": j}) for j in (8, 2000)],
    *[("bij,bj->bi", {"b": 450000 // j**2, "i": j, "j": j}) for j in (3, 8, 16, 40)],
    *[("bj,bji->bi", {"b": 450000 // j**2, "i": j, "j": j}) for j in (3, 16, 40)],
    *[("bij,bjk->bik", {"b": 80000 // j**2, "i": j, "j": j, "k": j}) for j in (2, 4, 8)],
    ("bhd,hd->bh", {"b": 2000, "h": 8, "d": 32}),
    ("bhld,bhd->bhl", {"b": 4, "h": 8, "l": 300, "d": 64}),
    ("bchw,c->bhw", {"b": 8, "c": 3, "h": 128, "w": 128}),
    ("bchw,oc->bohw", {"b": 8, "c": 3, "o": 4, "h": 64, "w": 64}),
    ("ij,ji->", {"i": 700, "j": 700}),
    ("ij,ij->", {"i": 700, "j": 700}),
    ("bld,hkd->bhlk", {"b": 2, "l": 9, "d": 32, "h": 4, "k": 8}),
    ("bj,bj->b", {"b": 10, "j": 8}),
]


def _specs(library: Any) -> Iterator[Pair]:
    for spec, lengths in _SPECS:
        terms = spec.partition("->")[0].split(",")
        X, W = (library.asarray(_array(*map(lengths.get, term))) for term in terms)
        name = f"{spec}, {tuple(X.shape)} by {tuple(W.shape)}"
        yield Pair(name, partial(einlinear, spec, X, W), partial(library.einsum, spec, X, W))


def torch_specs() -> Iterator[Pair]:
    import torch

    return _specs(torch)


def experts() -> Iterator[Pair]:
    """Beside the same call with only the chosen experts."""
    for count, n, chosen in ((256, 128, 8), (256, 512, 8), (2000, 32, 2)):
        X, index = _array(1, 1, n), _RANDOM.choice(count, (1, chosen), replace=False)
        layer = Linear(_array(n, n))
        layers = tuple(layer.freeze("int8") for _ in range(count))
        few = partial(indexed_linear, X, tuple(layers[i] for i in index[0]), np.arange(chosen))
        name = f"top-{chosen} of {count} frozen layers, {n} -> {n}"
        yield Pair(name, partial(indexed_linear, X, layers, index), few)
    for count, n, rows in ((100000, 8, 4), (100000, 8, 1000), (1000, 32, 4)):
        X, W, index = _array(rows, n), _array(count, n, n), _RANDOM.integers(count, size=rows)
        few = partial(indexed_linear, X, W[index], np.arange(rows))
        name = f"{rows} rows over {count} stacked experts, {n} -> {n}"
        yield Pair(name, partial(indexed_linear, X, W, index), few)


def rows() -> Iterator[Pair]:
    weights = _array(4096, 2048)
    for copies, storage in itertools.product((1, 8), (None, "bfloat16", "int8", "int4")):
        layer = Linear(np.tile(weights, (copies, 1))).freeze(storage)
        W = layer.thaw().weight
        for index in (_RANDOM.integers(1, len(W), size=512), np.arange(512)):
            name = f"{storage}, 512 {'random' if index[0] else 'consecutive'} rows of {W.shape}"
            yield Pair(name, partial(layer.rows, index), partial(W.__getitem__, index), allowed=8)


def tables() -> Iterator[Pair]:
    import pandas as pd

    for rows, n in ((100, 500), (100, 5), (20000, 20)):
        names = [f"x{i}" for i in range(n)]
        df, w = pd.DataFrame(_array(rows, n, dtype="float64"), columns=names), _array(n)
        for name, weights in (("an array", w), ("a Series", pd.Series(w, names))):
            plain = partial(df.__matmul__, weights)
            yield Pair(f"{rows} x {n} by {name}", partial(linear, df, weights), plain, allowed=3)


def jax() -> Iterator[Pair]:
    import jax
    import jax.numpy as jnp

    def compiled(function: Any, *operands: Any) -> Callable[[], Any]:
        jitted = jax.jit(function)
        return lambda: jitted(*operands).block_until_ready()

    W = jnp.asarray(_array(4096, 1024))
    for shape in ((1, 1024), (1024,), (1, 1, 1024), (4, 1024)):
        X, plain = jnp.asarray(_array(*shape)), partial(jnp.einsum, "...n,mn->...m")
        yield Pair(f"jit, {shape} -> 4096", compiled(linear, X, W), compiled(plain, X, W))
    int4 = Linear(W).freeze("int4")
    int8 = int4.thaw().freeze("int8")
    for rows in (1, 4):
        X = jnp.asarray(_array(rows, 1024))
        calls = compiled(int4, X), compiled(int8, X)
        yield Pair(f"jit, int4 beside int8, {rows} x 1024 -> 4096", *calls, 5, 2e-2)


GROUPS: dict[str, Callable[[], Iterator[Pair]]] = {
    "specs": partial(_specs, np),
    **{
        group.__name__: group
        for group in (torch_specs, shapes, layouts, dtypes, narrow, experts, rows, tables, jax)
    },
}
