"""From readings to the record that is saved as JSON: ratios, their spread, and targets."""

import datetime
import json
import shlex
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

from . import contenders, machine
from .cases import Case
from .comparison import Comparison, Target
from .measure import Measurements
from .trial import Reading

Record = dict[str, Any]

# A pool of spinning threads collapses when it loses a CPU, which would flatter xplinear.
_MOST_OTHER_LOAD = 0.15


def summarize(backend: str, comparisons: list[Comparison], measured: Measurements) -> Record:
    ceilings = _ceilings(measured)
    records = [_comparison(comparison, measured) for comparison in comparisons]
    if ceilings:
        groups = (group for record in records for group in record["groups"])
        for row in (row for group in groups for row in group["cases"]):
            row.update(_shares(row, ceilings))
    return {
        "backend": backend,
        "command": shlex.join(["python", *sys.orig_argv[1:]]),
        "date": datetime.date.today().isoformat(),
        "hardware": machine.hardware(),
        "software": dict(sorted(measured.software.items())),
        "ceilings": ceilings,
        "comparisons": records,
        "failures": measured.failures,
    }


def save(record: Record, path: Path) -> None:
    path.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def _ceilings(measured: Measurements) -> dict[str, float]:
    """A GPU's limits: the rates of its bare product, by dtype, and of a copy."""
    ceilings = {}
    for ((case, _), entrant), readings in measured.rounds.items():
        if entrant.prepare is contenders.bare_product:
            ceilings[f"{case.dtype} TFLOP/s"] = (
                case.flops / min(_column(readings, "seconds")) / 1e12
            )
        elif entrant.prepare is contenders.copy:
            ceilings["GB/s"] = case.nbytes / min(_column(readings, "seconds")) / 1e9
    return ceilings


def _shares(row: Record, ceilings: dict[str, float]) -> Record:
    shares = {"TFLOP/s": row["GFLOP/s"] / 1e3}
    if peak := ceilings.get(f"{row['dtype']} TFLOP/s"):
        shares["% of peak"] = 100 * shares["TFLOP/s"] / peak
    if bandwidth := ceilings.get("GB/s"):
        shares["% of bandwidth"] = 100 * row["GB/s"] / bandwidth
    return shares


def _comparison(comparison: Comparison, measured: Measurements) -> Record:
    groups = []
    for name, cases in comparison.groups.items():
        rows = [_case(comparison, case, measured) for case in cases]
        missing = [case.label for case, row in zip(cases, rows, strict=True) if row is None]
        targets = [target for target in comparison.targets if target.group in (None, name)]
        done = [row for row in rows if row is not None]
        groups.append({"name": name, **_group(done, targets, missing, comparison.unit)})
    return {
        "name": comparison.name,
        "subject": comparison.subject.name,
        "peer": " plus ".join(peer.name for peer in comparison.peers),
        "unit": comparison.unit,
        "groups": groups,
    }


def _case(comparison: Comparison, case: Case, measured: Measurements) -> Record | None:
    heat = case, comparison.method
    keys = [(heat, entrant) for entrant in (comparison.subject, *comparison.peers)]
    if not all(key in measured.rounds for key in keys):
        return None
    ours, *theirs = (measured.rounds[key] for key in keys)
    row: Record = {"case": case.label, "error": measured.errors[keys[0]], "rounds": len(ours)}
    if comparison.method != "time":
        return row | _spread(_column(ours, comparison.unit))
    seconds, work = _column(ours, "seconds"), comparison.subject.variant(case)
    row |= {
        "dtype": case.dtype,
        "other load": measured.other_load[heat],
        "µs": 1e6 * np.median(seconds),
        "host µs": 1e6 * np.median(_column(ours, "host_seconds")),
        "GFLOP/s": work.flops / np.median(seconds) / 1e9,
        # The case does not know the size of compressed weights.
        "GB/s": 0 if comparison.subject.storage else work.nbytes / np.median(seconds) / 1e9,
    }
    if not theirs:
        return row | _spread(work.nbytes / seconds / 1e9)
    # Ratios are taken within a round, where both met the same state of the machine.
    peer_seconds = sum(_column(readings, "seconds") for readings in theirs)
    ratios = seconds / peer_seconds if comparison.unit == "x the time" else peer_seconds / seconds
    return row | {
        "peer µs": 1e6 * np.median(peer_seconds),
        "peer host µs": 1e6 * sum(np.median(_column(peer, "host_seconds")) for peer in theirs),
        "peer GFLOP/s": case.flops / np.median(peer_seconds) / 1e9,
        "peer GB/s": case.nbytes / np.median(peer_seconds) / 1e9,
        "extra µs": 1e6 * np.median(seconds - peer_seconds),
        **_spread(ratios),
    }


def _column(readings: list[Reading], name: str) -> Any:
    return np.array([reading[name] for reading in readings])


def _spread(values: Any) -> Record:
    low, median, high = np.percentile(values, [25, 50, 75]).tolist()
    return {"median": median, "quartiles": [low, high]}


def _group(rows: list[Record], targets: list[Target], missing: list[str], unit: str) -> Record:
    medians, figures = [row["median"] for row in rows], {}
    if rows:
        figures = {"lowest": min(medians), "highest": max(medians)}
    if rows and unit.startswith("x"):
        figures["geometric mean"] = statistics.geometric_mean(medians)
        figures["most extra µs"] = max(row["extra µs"] for row in rows)
    verdicts = [
        {
            "statistic": target.statistic,
            "bound": target.bound,
            "target": _wording(target),
            "measured": figures.get(target.statistic),
            "verdict": "incomplete"
            if missing
            else "met"
            if _meets(target, rows, figures)
            else "missed",
        }
        for target in targets
    ]
    return {
        "figures": figures,
        "targets": verdicts,
        "cases": rows,
        "not measured": missing,
        "disturbed": [row["case"] for row in rows if row.get("other load", 0) > _MOST_OTHER_LOAD],
    }


def _is_floor(target: Target) -> bool:
    return target.statistic in ("geometric mean", "lowest")


def _wording(target: Target) -> str:
    excuse = "" if target.forgiven_us is None else f", or {target.forgiven_us:g} µs more"
    return f"{'≥' if _is_floor(target) else '≤'} {target.bound:g}{excuse}"


def _meets(target: Target, rows: list[Record], figures: dict[str, float]) -> bool:
    if target.forgiven_us is not None:
        slower = [row for row in rows if row["extra µs"] > target.forgiven_us]
        return all(row["median"] >= target.bound for row in slower)
    figure = figures[target.statistic]
    return figure >= target.bound if _is_floor(target) else figure <= target.bound
