"""Dask: lazy graphs in which every block is planned and routed like any other array.

That makes this backend a client of the plans, so it stands above them and registers itself.
"""

from .. import _dispatch
from .._core.routes import Backend


def register() -> None:
    _dispatch.register("dask.array", "Array", _load)


def _load() -> Backend:
    from .routes import BACKEND

    return BACKEND
