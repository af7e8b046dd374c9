"""What a conversion did."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NoReturn

_MOST_PATTERNS = 12


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for a summary."""

    action: str
    converted: dict[str, str]  # a module's name → what it is now
    left: dict[str, str]  # a module's name → why it was left alone
    bytes_before: int  # of the parameters and buffers, tied ones counted once
    bytes_after: int
    dense: dict[str, int] = field(default_factory=dict)  # a large weight's key → its bytes
    hint: str = ""  # the option that would gain most

    def __repr__(self) -> str:
        verb = "restored" if self.action == "thaw" else "converted"
        lines = [
            f"{self.action}: {verb} {_count(len(self.converted))}, left {len(self.left)}. "
            f"Weights: {size_text(self.bytes_before)} before, {size_text(self.bytes_after)} after."
        ]
        lines += _groups(self.converted, verb.capitalize() + " {count}: {what}")
        lines += _groups(self.left, "Left {count}: {what}")
        return "\n".join([*lines, *self._dense_lines(), *filter(None, [self.hint])])

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"This is the report of xplinear.torch.{self.action}, not the model, which it changes "
            f"in place. Write `{self.action}(model, ...)` without `model =`."
        )

    def _dense_lines(self) -> Iterator[str]:
        def amount(keys: Iterable[str]) -> str:
            nbytes = sum(self.dense[key] for key in keys)
            return f"{size_text(nbytes)}, {nbytes / self.bytes_after:.0%}"

        if self.dense:
            yield f"Still dense: {amount(self.dense)} of the bytes"
        alike = _alike(self.dense)
        yield from _first([f"{_pattern(*item)}: {amount(item[1])}" for item in alike.items()])


def _groups(described: dict[str, str], heading: str) -> Iterator[str]:
    groups: dict[str, list[str]] = {}
    for name, what in described.items():
        groups.setdefault(what, []).append(name or "(the model itself)")
    for what, names in groups.items():
        yield heading.format(count=_count(len(names)), what=what)
        yield from _first([_pattern(*item) for item in _alike(names).items()])


def _first(lines: list[str]) -> Iterator[str]:
    yield from (f"  {line}" for line in lines[:_MOST_PATTERNS])
    if len(lines) > _MOST_PATTERNS:
        yield f"  and {len(lines) - _MOST_PATTERNS} more"


def _alike(names: Iterable[str]) -> dict[str, list[str]]:
    """Names that differ only in their numbers, by their pattern."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), []).append(name)
    return alike


def _pattern(pattern: str, names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 2 else f"{pattern} ({len(names)})"


def _count(count: int) -> str:
    return f"{count} module{'s' * (count != 1)}"


def size_text(nbytes: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{nbytes} bytes"
