"""From readings to the rows that are saved: one for each case and peer of a comparison."""

import datetime
import json
import shlex
import sys
from pathlib import Path
from typing import Any

import numpy as np

from . import machine
from .cases import Case
from .comparison import Comparison, Contender, Reading

Record = dict[str, Any]


def new_run() -> Record:
    command, started = shlex.join(["python", *sys.orig_argv[1:]]), datetime.datetime.now()
    facts = {"command": command, "started": started.isoformat(), "hardware": machine.hardware()}
    return facts | {"software": {}, "rows": [], "failures": []}


def save(run: Record, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def load(path: Path) -> Record:
    return json.loads(path.read_text(encoding="utf-8"))


def rows(
    comparison: Comparison, case: Case, rounds: dict[Contender, list[Reading]]
) -> list[Record]:
    """None for a peer that failed, and none at all if the subject did."""

    def column(contender: Contender, name: str = "seconds") -> Any:
        return np.array([reading[name] for reading in rounds[contender]])

    def notes(contender: Contender) -> Reading:
        names = [name for name in rounds[contender][0] if name != "seconds"]
        return {name: np.median(column(contender, name)) for name in names}

    def row(values: Any, details: Record, peer: str = "") -> Record:
        low, median, high = np.percentile(values, [25, 50, 75]).tolist()
        key = {"comparison": comparison.name, "peer": peer, "case": case.label, "unit": unit}
        return key | {"figure": median, "quartiles": [low, high], **details}

    if (subject := comparison.subject) not in rounds:
        return []
    if (unit := comparison.unit) == "MiB":
        return [row(column(subject, unit), {})]
    ours, work, found = column(subject), subject.view(case), []
    rates = {
        "GFLOP/s": work.flops / np.median(ours) / 1e9,
        "GB/s": work.nbytes / np.median(ours) / 1e9,
    }
    details = {"µs": 1e6 * np.median(ours), **rates, "notes": notes(subject)}
    for team in comparison.teams:
        if all(member in rounds for member in team.members):
            fastest = min(team.members, key=lambda member: np.median(column(member)))
            theirs = column(fastest)
            # Ratios are taken within a round, where both met the same state of the machine.
            ratios = {"x the time": ours / theirs, "% of the peer": 100 * theirs / ours}
            peer = {"peer µs": 1e6 * np.median(theirs), "peer notes": notes(fastest)}
            found.append(row(ratios.get(unit, theirs / ours), details | peer, team.name))
    return found if comparison.peers else [row(work.nbytes / ours / 1e9, details)]
