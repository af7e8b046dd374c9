"""Dask."""

import math
from typing import Any

import array_api_compat.dask.array as xp

from .._typing import Array, Shape
from .portable import Backend


class DaskBackend(Backend):
    accepts_numpy = True

    def shape(self, array: Array) -> Shape:
        return tuple(None if math.isnan(length) else length for length in array.shape)

    def device(self, array: Array) -> Any:
        return None


BACKEND: Backend = DaskBackend("dask", xp)
