"""Which backend serves a value, and which of its routes takes a call."""

from . import forks
from .backends import NUMPY, backend_of, register
from .routing import decoded, resolve, route
from .signatures import is_dynamo_tracing, signature

forks.guard()

__all__ = [
    "NUMPY",
    "backend_of",
    "decoded",
    "is_dynamo_tracing",
    "register",
    "resolve",
    "route",
    "signature",
]
