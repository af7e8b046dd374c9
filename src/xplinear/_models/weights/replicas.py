"""Frozen weights under `DistributedDataParallel`, which would broadcast their dense values.

It takes a list of the parameters to leave out, but only from the outermost module, and a model is
often wrapped after it is frozen. So the list is given as it takes hold of that module.
"""

import functools
import zlib
from typing import Any

import torch
from torch import distributed, nn

from .. import private


@functools.cache
def watch(kind: type) -> None:
    """From when the first weight of this kind is frozen or loaded."""
    # torch.compile would trace it for its own modules too, and fail on one that is half built.
    private.never_compile(_on_registration)
    hook = functools.partial(_on_registration, kind)
    nn.modules.module.register_module_module_registration_hook(hook)


def _on_registration(kind: type, parent: nn.Module, name: str, model: Any) -> None:
    is_wrapped = name == "module" and isinstance(parent, nn.parallel.DistributedDataParallel)
    if is_wrapped and model is not None:
        ignored = parent.parameters_to_ignore
        named = model.named_parameters()
        frozen = {key: W for key, W in named if type(W) is kind and key not in ignored}
        ignored.update(frozen)
        if frozen:
            _take_those_of_the_first_rank(list(frozen.values()), parent.process_group)


def _take_those_of_the_first_rank(weights: list[Any], group: Any) -> None:
    """As it does for other parameters. Only weights that differ are sent, and those compact."""
    by_rank: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(by_rank, [_checksum(W) for W in weights], group)
    if len(set(map(len, by_rank))) > 1:
        raise RuntimeError(
            f"The ranks have {list(map(len, by_rank))} frozen weights. Freeze the model alike on "
            "every rank."
        )
    for weight, *checksums in zip(weights, *by_rank, strict=True):
        if len(set(checksums)) > 1:
            message = [weight.layers]
            distributed.broadcast_object_list(message, distributed.get_global_rank(group, 0), group)
            weight.hold(message[0])


def _checksum(weight: Any) -> int:
    total = zlib.crc32(repr(weight.options).encode())
    for layer in weight.layers:
        for tensor in layer.state_dict().values():
            total = zlib.crc32(tensor.view(torch.uint8).numpy(), total)
    return total
