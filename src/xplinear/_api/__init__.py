"""The public functions and classes: signatures and docstrings, over the plans."""

from .. import _dask

_dask.register()
