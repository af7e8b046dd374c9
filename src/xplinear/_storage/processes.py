"""How `multiprocessing` sends a frozen layer to another process."""

import functools
import pickle
import sys
from typing import Any


def send_by_value(kind: type) -> None:
    """torch would move each tensor of the layer's state to shared memory.

    Those are temporaries, whose descriptors are closed before a new process can open them.
    """
    if "torch.multiprocessing" in sys.modules:
        _register(kind)


@functools.cache
def _register(kind: type) -> None:
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(kind, _reduced)


def _reduced(layer: Any) -> Any:
    return pickle.loads, (pickle.dumps(layer),)
