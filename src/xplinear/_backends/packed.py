"""Frozen weights in the panels that the CPU kernel streams, for any library with CPU arrays."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from .. import _dtypes, _kernel
from .._kernel import PANEL
from .._typing import Array
from .weights import GROUP, Compressed, Weights

if TYPE_CHECKING:
    from .portable import Backend

_CACHE_LINE = 64


def is_packable(backend: "Backend", compressed: Compressed) -> bool:
    return (
        _kernel.ISA is not None
        and 0 not in backend.shape(compressed.values)
        and (
            compressed.storage is not None or backend.dtype_name(compressed.values) in _dtypes.REALS
        )
    )


class PackedWeights(Weights):
    """Flat arrays of panels. A panel is `PANEL` rows of an (m, n) matrix, stored as (n, PANEL).

    The last panel is only as wide as the rows left, and one cache line of zeros follows it, so
    that the kernel may load whole vectors. `view(memory, like)` sees NumPy bytes as an array of
    the library and dtype of `like`.
    """

    def __init__(
        self, backend: "Backend", compressed: Compressed, view: Callable[[Array, Array], Array]
    ) -> None:
        self._view = view
        super().__init__(backend, compressed)
        self.kernel_dtype = self.storage or backend.dtype_name(self.values)

    def _own(self, matrix: Array) -> Array:
        m, n = matrix.shape
        size = self.backend.nbytes(matrix) + _CACHE_LINE
        # NumPy asks for huge pages, which streaming needs, but aligns to 16 bytes only.
        memory = np.zeros(size + _CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE
        flat = self._view(memory[start : start + size], matrix)
        whole = m - m % PANEL
        panels = flat[: whole * n].reshape(m // PANEL, n, PANEL)
        panels[...] = matrix[:whole].reshape(m // PANEL, PANEL, n).mT
        flat[whole * n : m * n].reshape(n, m - whole)[...] = matrix[whole:].mT
        return flat

    @property
    def nbytes(self) -> int:
        return super().nbytes - _CACHE_LINE * (1 if self.scales is None else 2)

    def compressed(self) -> Compressed:
        n = self.shape[1]
        scales = None if self.scales is None else self._unpacked(self.scales, -(-n // GROUP))
        return Compressed(self._unpacked(self.values, n), scales, self.storage)

    def _unpacked(self, flat: Array, n: int) -> Array:
        m = self.shape[0]
        whole = m - m % PANEL
        panels = flat[: whole * n].reshape(m // PANEL, n, PANEL).mT.reshape(whole, n)
        rest = flat[whole * n : m * n].reshape(n, m - whole).mT
        return self.backend.xp.concat([panels, rest], axis=0)
