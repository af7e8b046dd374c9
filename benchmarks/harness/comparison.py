"""What a comparison is: a subject, its peers, its cases, and the unit of its figure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .cases import Case

Call = Callable[[], Any]
Reading = dict[str, float]
Unit = Literal["x the speed", "x the time", "% of the peer", "GB/s", "MiB"]


@dataclass
class Reporting:
    """A call that gives a reading beside its result. Its "seconds" replace the harness's own."""

    run: Callable[[], tuple[Any, Reading]]
    readings: list[Reading] = field(default_factory=list)

    def __call__(self) -> Any:
        result, reading = self.run()
        self.readings.append(reading)
        return result


@dataclass(frozen=True)
class Contender:
    """One process. Comparisons that name the same contender and case share its timings."""

    name: str
    prepare: Callable[..., Call]  # from the case, the library and the operands
    backend: str = "numpy"
    variant: Callable[[Any], Case] | None = None  # gives the case as this contender computes it
    storage: str | None = None  # replaces the case's

    def view(self, case: Case) -> Case:
        case = replace(case, storage=self.storage or case.storage)
        return self.variant(case) if self.variant else case


@dataclass(frozen=True)
class Team:
    """A peer made of several: on each case the fastest of them."""

    name: str
    members: tuple[Contender, ...]


@dataclass(frozen=True)
class Comparison:
    name: str
    title: str
    subject: Contender
    peers: Sequence[Contender | Team]  # each gets a figure of its own
    cases: Sequence[Case]
    unit: Unit = "x the speed"

    @property
    def teams(self) -> list[Team]:
        return [peer if isinstance(peer, Team) else Team(peer.name, (peer,)) for peer in self.peers]

    @property
    def contenders(self) -> list[Contender]:
        return [self.subject, *(member for team in self.teams for member in team.members)]
