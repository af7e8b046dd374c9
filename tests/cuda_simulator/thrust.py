"""CuPy sorts with Thrust, which is compiled for real GPUs. NumPy stands in for it."""

import numpy as np


def adjust(cupy):
    def argsort(array, axis=-1, **options):
        assert set(options) <= {"kind"}, f"the simulated argsort does not know {options}"
        with array.device:
            return cupy.asarray(np.argsort(array.get(), axis, kind="stable"))

    cupy.argsort = argsort
