"""The dense values behind a state dict's tensor or a cast, which take no memory until used."""

from typing import Any

import torch

from .wrapper import refusal


class Expansion:
    """Writes reach `owner`, as those to a state dict's tensors do in any model. A cast has none."""

    def __init__(self, frozen: Any, dtype: torch.dtype, owner: Any = None) -> None:
        self.frozen = frozen  # a frozen weight with these values, or None once a cast is written to
        self.dtype, self.owner, self.is_written = dtype, owner, False
        self._values: torch.Tensor | None = None

    def values(self) -> torch.Tensor:
        if self._values is None:
            with torch.inference_mode(False):
                self._values = self.frozen.dense().to(self.dtype)
        return self._values

    def is_current(self) -> bool:
        layers = getattr(self.owner, "layers", None)
        return layers is self.frozen.layers and self.owner.dtype == self.dtype

    def takes_whole(self, values: torch.Tensor) -> bool:
        """Replace all the values without expanding the old ones, if nothing has seen those."""
        if self._values is not None or self.owner is None or not self.is_current():
            return False
        self._freeze(values.expand(self.frozen.shape))
        return True

    def before_writing(self) -> None:
        if self.owner is not None and not self.is_current():
            if type(self.owner) is not type(self.frozen):
                raise refusal("take writes to a state dict from before `thaw`", self.frozen.key)
            self.values().copy_(self.owner.dense())

    def after_writing(self) -> None:
        """The values stay unrounded here, so that a sum in several steps is rounded once."""
        self.is_written = True
        if self.owner is None:
            self.frozen = None
            return
        try:
            self._freeze(self.values())
        except BaseException:
            self.values().copy_(self.owner.dense())
            raise

    def _freeze(self, values: torch.Tensor) -> None:
        self.owner.load(values)
        self.frozen = self.owner.alias()
