"""Whether this thread is being traced. torch's own answers are flags of the whole process."""

from collections.abc import Callable

import torch

_is_dynamo_reading: Callable[[], bool] = torch.compiler.is_dynamo_compiling
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
# An older torch cannot tell exporting from compiling.
CAN_TELL_EXPORTING = hasattr(torch.compiler, "is_exporting")


def is_compiling() -> bool:
    """Or exporting. Dynamo reads this very code, and the other tracers run it under their modes."""
    return _is_dynamo_reading() or (_count_dispatch_modes() > 0 and torch.compiler.is_compiling())


def is_exporting() -> bool:
    return CAN_TELL_EXPORTING and is_compiling() and torch.compiler.is_exporting()
