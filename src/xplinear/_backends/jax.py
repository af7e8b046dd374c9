"""JAX: the portable route, with JAX's own dtypes, weak types and erf."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.calls import DecodeCall, FrozenCall, LinearCall
from .._core.library import Library
from .._core.routes import Backend, Route
from .._core.runs import LinearRoute
from .._core.typing import Namespace
from .._core.typing import OwnArray as Array
from .._standard.activations import gated
from .._standard.formats.gguf import BLOCKS
from .._standard.routes import linear_route
from . import jax_frozen
from .numpy import BACKEND as NUMPY

# Donating the matrix lets XLA update it where it lies.
_update_rows = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and isinstance(value, jax.Array)


class JaxLibrary(Library):
    accepts_numpy = True
    is_standard = False
    has_views = True

    def adopt(self, argument: str, value: Any) -> Array:
        is_wrapped = not isinstance(value, jax.Array) and hasattr(value, "__jax_array__")
        return value.__jax_array__() if is_wrapped else value

    def signature(self, X: Any, W: Any, b: Any) -> Hashable | None:
        key: list[Any] = [jax.config.jax_enable_x64]
        for a in (X, W, b):
            if _is_concrete(a):
                key += a.shape, a.dtype, self.is_weak_scalar(a), a.committed and a.sharding
            elif a is None or type(a) in (int, float, complex):
                key.append(type(a))
            else:
                return None
        return tuple(key)

    def stamp(self, array: Array) -> tuple[Any, ...]:
        return ()  # its arrays never change

    def checked(self, index: Array, count: int, check: Callable[..., None]) -> Array:
        jax.debug.callback(lambda values: check(NUMPY.library, np.asarray(values)), index)
        return index

    def device(self, array: Array) -> Any:
        # Tracers have no device, and JAX places uncommitted arrays wherever they are needed.
        if isinstance(array, (jax.core.Tracer, np.ndarray)) or not array.committed:
            return None
        devices = sorted(array.devices(), key=lambda device: device.id)
        return devices[0] if len(devices) == 1 else tuple(devices)

    def dtype(self, name: str) -> Any:
        return jnp.dtype(name)

    def default_dtypes(self, device: Any) -> tuple[str, str]:
        return self.supported_dtype("int64", device), self.supported_dtype("float64", device)

    def supported_dtype(self, dtype: str, device: Any) -> str:
        return str(jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)).name)

    def is_weak_scalar(self, array: Array) -> bool:
        return bool(getattr(array, "weak_type", False)) and array.shape in ((), (1,))

    @contextlib.contextmanager
    def computing(self, device: Any) -> Iterator[None]:
        # These switches guard the caller's own arithmetic. Ours follows rules that were checked.
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            super().computing(device),
        ):
            yield

    def can_read(self, array: Array) -> bool:
        return not isinstance(array, jax.core.Tracer)

    def is_at_hand(self, array: Array) -> bool:
        # Under `jit`, even a comparison of a constant is traced.
        if not self.can_read(array) or not self.can_read(jnp.zeros(())):
            return False
        return isinstance(array, np.ndarray) or all(d.platform == "cpu" for d in array.devices())

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(jax.lax.stop_gradient(array))

    def from_numpy(self, array: Array, dtype: str, device: Any) -> Array:
        return self._placed(jnp.array(array, dtype=self.supported_dtype(dtype, device)), device)

    def zeros(self, shape: Any, dtype: str, device: Any) -> Array:
        return self._placed(jnp.zeros(shape, self.supported_dtype(dtype, device)), device)

    def arange(self, stop: int, device: Any) -> Array:
        return self._placed(jnp.arange(stop), device)  # NumPy cannot count to a symbolic length

    def astype(self, array: Array, dtype: str) -> Array:
        return jnp.asarray(array, dtype=self.supported_dtype(dtype, None))

    def settled(self, array: Array) -> Array:
        # XLA's CPU fusions repeat a scale's decoding for each weight, and ignore a barrier. They
        # do not reach into a branch whose condition they cannot see.
        if not isinstance(array, jax.core.Tracer) or jax.default_backend() != "cpu":
            return array
        is_true = jax.lax.optimization_barrier(jnp.asarray(True))
        return jax.lax.cond(is_true, lambda same: same, lambda other: other + other, array)

    def copy(self, array: Array) -> Array:
        return jax.lax.stop_gradient(jnp.array(array))

    def can_fill(self, like: Array) -> bool:
        return not isinstance(like, jax.core.Tracer) and not isinstance(self.device(like), tuple)

    def fill_rows(self, matrix: Array, start: int, block: Array) -> Array:
        # Waiting keeps JAX from queueing every block at once.
        return jax.block_until_ready(_update_rows(matrix, block, (start, 0)))

    def _placed(self, array: Array, device: Any) -> Array:
        # Beside sharded operands an array stays uncommitted, and JAX replicates it.
        return (
            array if device is None or isinstance(device, tuple) else jax.device_put(array, device)
        )


def _gelu(xp: Namespace, z: Array) -> Array:
    return gated(xp, z, lambda z: 0.5 * jax.lax.erfc(z * -math.sqrt(0.5)))


def _without_transposing(xp: Namespace, X: Array, W: Array, b: Any, activation: Any) -> Array:
    """Beside one row, XLA would copy a transposed W."""
    batch = tuple(range(W.ndim - 2))
    Z = jax.lax.dot_general(X, W, (((X.ndim - 1,), (W.ndim - 1,)), (batch, batch)))
    Z = Z if b is None else Z + b
    return Z if activation is None else activation(xp, Z)


def _product(library: Library, call: LinearCall, transposes: bool = False) -> LinearRoute:
    """The standard has no erf, and its stand-in takes thirty operations."""
    activation = _gelu if call.activation == "gelu" else None
    if transposes or call.layout == "in_out" or len(call.w_shape) == 1:
        return linear_route(library, call, activation)
    return linear_route(library, call, activation, _without_transposing)


@partial(jax.jit, static_argnums=0)
def _compiled(call: LinearCall, X: Array, W: Array, b: Array) -> Array:
    return _product(BACKEND.library, call).run(X, W, b)


def _linear(library: Library, call: LinearCall) -> LinearRoute:
    """An eager call is one dispatch. A traced one stays the plain formula."""
    plain = _product(library, call)

    def run(X: Array, W: Array, b: Any) -> Array:
        if _is_concrete(X) and _is_concrete(W) and (b is None or _is_concrete(b)):
            return _compiled(call, X, W, b)
        return plain.run(X, W, b)

    return plain._replace(run=run)


_transposing_product = partial(_product, transposes=True)


def _frozen(library: Library, call: FrozenCall) -> Route | str:
    """Beside one row, XLA fuses the transposition with any decoding but that of GGUF's blocks."""
    has_blocks = call.weights.format.kernel_name in BLOCKS
    return jax_frozen.frozen_route(_product if has_blocks else _transposing_product, library, call)


BACKEND = Backend(
    JaxLibrary("jax", jnp),
    {LinearCall: (_linear,), FrozenCall: (_frozen,), DecodeCall: (jax_frozen.decode_route,)},
)
