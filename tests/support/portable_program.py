"""What test_portable.py runs under XPLINEAR_PORTABLE=1, with a backend's name as its argument."""

import importlib.util
import sys
from unittest import mock

import backends
import numpy as np
from reference import assert_close, assert_linear, random, widen

from xplinear import Linear, _kernel, attention_vjp, einlinear, explain, linear, linear_vjp


def forbidden(*arguments, **options):
    raise AssertionError("a kernel was called")


class Unusable:
    """An operation may be prepared, for operands that the definitions cannot take."""

    def __getattr__(self, method):
        return forbidden


def main(xp):
    if _kernel.native is not None:
        for name in ("encode", "pack"):
            mock.patch.object(_kernel.native, name, forbidden).start()
        for name in ("native.Operation", "attention._operation"):
            mock.patch(f"xplinear._kernel.{name}", return_value=Unusable()).start()
    if xp.library == "cupy":
        importlib.import_module("xplinear._backends.cupy.routes").kernel = lambda *names: forbidden

    X, W, b = random((40, 256)), random((200, 256)) / 16, random(200)
    sent, options = [xp.asarray(operand) for operand in (X, W, b)], {"activation": "relu"}
    expected_route = "blockwise" if xp.library == "dask" else "portable"
    assert explain(*sent).route == expected_route
    Y, pullback = linear_vjp(*sent, **options)
    for result in (Y, linear(*sent, **options), einlinear("bn,mn->bm", *sent, **options)):
        assert_linear(xp, result, X, W, b, **options)
    assert_close(xp, pullback(Y)[1], widen(xp.to_numpy(Y)).T @ X, "float32", roundings=16)
    for storage in (None, "bfloat16", "int8"):
        frozen = Linear(*sent[1:], **options).freeze(storage)
        assert frozen.explain(sent[0]).route == expected_route
        assert_linear(xp, frozen(sent[0]), X, xp.to_numpy(frozen.thaw().weight), b, **options)

    zeros = xp.asarray(np.zeros((40, 4), "float32"))
    Y, pullback = attention_vjp(zeros, zeros, sent[0])
    means = np.broadcast_to(widen(X).mean(axis=0), X.shape)
    assert_close(xp, Y, means, "float32", roundings=16)
    assert_close(xp, pullback(sent[0])[2], means, "float32", roundings=16)

    if xp.library == "numpy" and importlib.util.find_spec("scipy"):
        sparse = importlib.import_module("scipy.sparse").csr_array(X)
        assert explain(sparse, W).route == "sparse"
        for result in (linear(sparse, W, b, **options), Linear(W, b, **options).freeze()(sparse)):
            assert_linear(xp, result, X, W, b, **options)


if __name__ == "__main__":
    main(backends.load(sys.argv[1]))
