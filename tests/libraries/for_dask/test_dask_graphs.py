"""What a graph holds and how much work it is."""

import pickle
import threading

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
from reference import assert_linear, random

from xplinear import Linear, attention_vjp, einlinear_vjp, explain, linear, linear_vjp
from xplinear._dask import tasks as dask_tasks
from xplinear._kernel import threads


def optimized(array):
    return dict(dask.optimize(array)[0].__dask_graph__())


def generated(shape, chunks, seed=0):
    return da.random.default_rng(seed).random(shape, dtype="float32", chunks=chunks)


def loaded(shape, chunks, seed=0):
    """Unlike `generated`, a source that Dask fuses into what reads it, as it does a Zarr array."""
    return da.full(shape, seed, dtype="float32", chunks=chunks)


def refuse_to_compute(*_, **__):
    raise AssertionError("a lazy array was computed")


def test_nothing_is_computed_until_the_user_asks():
    X, W, b = (generated(shape, 2) for shape in ((2, 4, 4), (4, 4), (4,)))
    with dask.config.set(scheduler=refuse_to_compute):
        layer = Linear(W, b, activation="gelu")
        results = [layer(X), layer.freeze()(X), layer.freeze().thaw().weight]
        results += layer.state_dict().values()
        for Y, pullback in (
            linear_vjp(X, W, b, activation="gelu"),
            einlinear_vjp("bld,bmd->blm", X, X, b[None] + b[:2, None]),
            attention_vjp(X, X, X, bias=W, causal=True),
        ):
            results += [Y, *pullback(Y)]
        record = explain(X, W, b)
        with pytest.raises(AssertionError, match="was computed"):
            results[0].compute()
    assert all(isinstance(result, da.Array) for result in results)
    assert (record.backend, record.route, record.shape) == ("dask", "blockwise", (2, 4, 4))
    assert "products: 8, with sums of 2 in float32" in str(record)


def test_loading_and_a_stack_of_layers_are_one_task_a_block():
    Y = loaded((400, 8), (10, -1))
    for seed in range(3):
        Y = Linear.init(8, 8, activation="relu", rng=seed)(Y)
    assert len(optimized(Y)) == 40 + 3 * 2  # and each W and b


@pytest.mark.parametrize(
    ("x_chunks", "w_shape", "w_chunks"),
    [
        ((10, -1), (8, 32), None),
        ((10, -1), (32,), None),
        ((10, 16), (8, 32), None),
        ((10, 2), (8, 32), None),
        ((10, 8), (64, 32), None),
        ((10, -1), (8, 32), (-1, -1)),
        ((10, -1), (8, 32), (2, -1)),
        ((10, 4), (8, 32), (2, 4)),
    ],
    ids=str,
)
@pytest.mark.parametrize("source", [generated, loaded])
def test_no_more_tasks_than_the_plain_expression(source, x_chunks, w_shape, w_chunks):
    X, b = source((200, 32), x_chunks), random(w_shape[:-1])
    W = random(w_shape) if w_chunks is None else source(w_shape, w_chunks, seed=1)
    plain = da.maximum(X @ W.T + b, 0)
    assert len(optimized(linear(X, W, b, activation="relu"))) <= len(optimized(plain))


@pytest.mark.parametrize("features", [-1, 64])
@pytest.mark.parametrize("frozen", [False, True])
def test_numpy_weights_enter_a_graph_once(frozen, features):
    layer = Linear(random((100, 256)))
    model = layer.freeze() if frozen else layer
    Y = sum(model(generated((24, 256), (2, features), seed)) for seed in range(2))
    # A scheduler sends each task by itself, so what tasks share by reference counts every time.
    sizes = [len(cloudpickle.dumps(task)) for task in optimized(Y).values()]
    assert sum(size for size in sizes if size > layer.weight.nbytes / 8) < 1.2 * layer.weight.nbytes
    assert sum(sizes) > layer.weight.nbytes


@pytest.mark.parametrize("features", [-1, 8])
def test_int8_weights_travel_compressed(features):
    layer = Linear(random((512, 64))).freeze("int8")
    Y = layer(generated((8, 64), (2, features)))
    assert len(pickle.dumps(Y)) < 1.5 * layer.nbytes


def test_a_graph_keeps_the_weights_that_it_was_built_with(xp):
    X, W, b = random((6, 4)), random((4, 4)), random(4)
    lazy, layer = da.from_array(X, chunks=(2, -1)), Linear(W.copy(), b.copy())
    before = layer(lazy)
    layer.weight *= 2
    layer.bias *= 2
    both = da.stack([before, layer(lazy) / 2])
    layer.weight[...] = np.nan
    assert_linear(xp, both, np.stack([X, X]), W, b)


def test_names_follow_values_and_options():
    X, W = generated((6, 4), (2, -1)), random((4, 4))
    assert linear(X, W, 1.0).name == linear(X, W.copy(), 1.0).name
    different = [
        linear(X, W),
        linear(X, W.T),  # the same bytes in memory
        linear(X, W, layout="in_out"),
        linear(X, W, 1.0),
        linear(X, W, 2.0),
        linear(X, W, activation="relu"),
        Linear(W).freeze()(X),
        Linear(W.T).freeze()(X),
    ]
    assert len({Y.name for Y in different}) == len(different)


def test_a_layer_is_not_repeated_for_each_block_of_the_next_weights(monkeypatch):
    outputs, product = [], dask_tasks.product
    monkeypatch.setattr(
        dask_tasks,
        "product",
        lambda call, *blocks: outputs.append(call.m) or product(call, *blocks),
    )
    hidden = linear(generated((6, 4), (2, -1)), random((5, 4)))
    linear(hidden + 1, generated((8, 5), (2, -1))).compute(scheduler="sync")
    assert (outputs.count(5), outputs.count(8)) == (3, 12)


def test_weights_of_one_block_are_loaded_once():
    loads = []

    def load():
        loads.append(1)
        return random((5, 4))

    W = da.map_blocks(load, chunks=((5,), (4,)), meta=np.empty((0, 0), "float32"))
    linear(generated((12, 4), (2, -1)), W).compute(scheduler="sync")
    assert len(loads) == 1


@pytest.mark.parametrize(("blocks", "share"), [(1, 8), (2, 4), (24, 1)])
def test_tasks_share_the_cpus(monkeypatch, blocks, share):
    limits, at_most = [], threads.at_most

    def record(limit):
        limits.append((threading.current_thread() is threading.main_thread(), limit))
        return at_most(limit)

    monkeypatch.setattr(threads, "usable_cpus", lambda: 8)
    monkeypatch.setattr(threads, "at_most", record)
    linear(generated((24, 4), (24 // blocks, -1)), random((5, 4))).compute(scheduler="threads")
    assert limits == [(False, share)] * blocks
