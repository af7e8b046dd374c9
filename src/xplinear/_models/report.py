"""What a conversion did."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_MOST_PATTERNS = 12


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for a summary."""

    action: str
    converted: dict[str, str]  # a module's name → what it is now
    left: dict[str, str]  # a module's name → why it was left alone
    bytes_before: int  # of the parameters and buffers, tied ones counted once
    bytes_after: int

    def __repr__(self) -> str:
        verb = "restored" if self.action == "thaw" else "converted"
        lines = [
            f"{self.action}: {verb} {_count(len(self.converted))}, left {len(self.left)}. "
            f"Weights: {_size(self.bytes_before)} before, {_size(self.bytes_after)} after."
        ]
        lines += _groups(self.converted, verb.capitalize() + " {count}: {what}")
        lines += _groups(self.left, "Left {count}: {what}")
        return "\n".join(lines)


def _groups(described: dict[str, str], heading: str) -> Iterator[str]:
    groups: dict[str, list[str]] = {}
    for name, what in described.items():
        groups.setdefault(what, []).append(name or "(the model itself)")
    for what, names in groups.items():
        yield heading.format(count=_count(len(names)), what=what)
        patterns = _patterns(names)
        yield from (f"  {pattern}" for pattern in patterns[:_MOST_PATTERNS])
        if len(patterns) > _MOST_PATTERNS:
            yield f"  and {len(patterns) - _MOST_PATTERNS} more"


def _patterns(names: list[str]) -> list[str]:
    """Many names that differ only in their numbers become one."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), []).append(name)
    return [
        ", ".join(each) if len(each) <= 2 else f"{pattern} ({len(each)})"
        for pattern, each in alike.items()
    ]


def _count(count: int) -> str:
    return f"{count} module{'s' * (count != 1)}"


def _size(nbytes: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{nbytes} bytes"
