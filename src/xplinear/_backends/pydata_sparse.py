"""pydata `sparse`: the definitions, with a product that takes any fill value."""

from typing import Any

import sparse

from .._core.library import Library
from .._core.routes import Backend
from .._core.typing import OwnArray as Array


class _Namespace:
    """An exponential leaves a fill value other than 0, which `sparse.matmul` refuses."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sparse, name)

    def matmul(self, A: Array, B: Array) -> Array:
        return _filled_with_zero(A) @ _filled_with_zero(B)


def _filled_with_zero(array: Array) -> Array:
    return array if array.fill_value == 0 else sparse.asarray(array.todense())


class SparseLibrary(Library):
    def to_numpy(self, array: Array) -> Array:
        return array.todense()


BACKEND = Backend(SparseLibrary("sparse", _Namespace()), {})
