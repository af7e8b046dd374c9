"""What a comparison is: a subject, its peers, groups of cases, and targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from .cases import Case
from .ceilings import Ceiling
from .contenders import Contender

Statistic = Literal["geometric mean", "lowest", "highest", "most extra µs"]
Unit = Literal["x the speed", "x the time", "GB/s", "MiB", "% CPU"]


@dataclass(frozen=True)
class Target:
    statistic: Statistic
    bound: float
    forgiven_us: float | None = None  # a case that is at most this much slower meets it too
    group: str | None = None  # None for each group


def speed(mean: float, lowest: float, forgiven_us: float | None = None) -> list[Target]:
    return [Target("geometric mean", mean), Target("lowest", lowest, forgiven_us)]


@dataclass(frozen=True)
class Comparison:
    name: str
    subject: Contender
    peers: Sequence[Contender | Ceiling]  # their times are added
    groups: dict[str, Sequence[Case]]  # each is summarized apart
    targets: Sequence[Target] = ()
    unit: Unit = "x the speed"

    @property
    def cases(self) -> list[Case]:
        return [case for cases in self.groups.values() for case in cases]

    @property
    def method(self) -> str:
        """The method of `Trial` that measures it."""
        return {"MiB": "memory", "% CPU": "idle"}.get(self.unit, "time")

    def keeping(self, wanted: Callable[[Case], bool]) -> Self:
        groups = {name: list(filter(wanted, cases)) for name, cases in self.groups.items()}
        return replace(self, groups={name: cases for name, cases in groups.items() if cases})
