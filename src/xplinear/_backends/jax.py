"""JAX: the portable route, with JAX's own dtypes, weak types and erf."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._typing import Array
from .portable import Backend


class JaxBackend(Backend):
    accepts_numpy = True

    def device(self, array: Array) -> Any:
        # Tracers have no device, and JAX places uncommitted arrays wherever they are needed.
        if isinstance(array, (jax.core.Tracer, np.ndarray)) or not array.committed:
            return None
        devices = sorted(array.devices(), key=lambda device: device.id)
        return devices[0] if len(devices) == 1 else tuple(devices)

    def dtype(self, name: str) -> Any:
        return jnp.dtype(name)

    def default_dtypes(self, device: Any) -> tuple[str, str]:
        return self.offered("int64", device), self.offered("float64", device)

    def offered(self, dtype: str, device: Any) -> str:
        return str(jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)).name)

    def is_weak_scalar(self, array: Array) -> bool:
        return bool(getattr(array, "weak_type", False)) and array.shape in ((), (1,))

    def from_numpy(self, array: Array, dtype: str, device: Any) -> Array:
        return self._placed(jnp.array(array, dtype=self.offered(dtype, device)), device)

    def zeros(self, shape: Any, dtype: str, device: Any) -> Array:
        return self._placed(jnp.zeros(shape, self.offered(dtype, device)), device)

    def astype(self, array: Array, dtype: str) -> Array:
        return jnp.asarray(array, dtype=self.offered(dtype, None))

    def copy(self, array: Array) -> Array:
        return jax.lax.stop_gradient(jnp.array(array))

    def normal_cdf(self, Z: Array) -> Array:
        return 0.5 * jax.lax.erfc(Z * -math.sqrt(0.5))

    def _placed(self, array: Array, device: Any) -> Array:
        # Beside sharded operands an array stays uncommitted, and JAX replicates it.
        return (
            array if device is None or isinstance(device, tuple) else jax.device_put(array, device)
        )


BACKEND: Backend = JaxBackend("jax", jnp)
