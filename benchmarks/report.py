"""The tables of a run. `python -m benchmarks.report FILE` prints those of a saved one."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from tabulate import tabulate

from .harness.results import Record, load

_SUFFIXES = {"x the speed": "x", "% of the peer": "%", "x the time": "x the time"}
BUSY = "other programs were running"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"


def table(rows: list[Record]) -> str:
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def grouped(rows: list[Record], *keys: str) -> dict[Any, list[Record]]:
    groups: dict[Any, list[Record]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def note(rows: list[Record], name: str) -> str:
    """The highest of a further figure, or the lowest of a "least" one; the peer's in brackets."""
    worst, digits = (min, ".4f") if name.startswith("least") else (max, ".4g")
    sides = [side for side in ("notes", "peer notes") if name in rows[0].get(side, {})]
    ours, *theirs = (format(worst(row[side][name] for row in rows), digits) for side in sides)
    return f"{name}: {ours}" + "".join(f" ({figure})" for figure in theirs)


def _notes(rows: list[Record]) -> str:
    parts = [note(rows, name) for name in rows[0].get("notes", {})]
    return "; ".join(parts + [BUSY] * any(row["busy"] for row in rows))


def summary(rows: list[Record]) -> Record:
    """Of one comparison beside one peer."""
    unit, figures = rows[0]["unit"], [row["figure"] for row in rows]
    suffix = _SUFFIXES.get(unit, f" {unit}")
    mean = statistics.geometric_mean(figures) if unit in _SUFFIXES else max(figures)
    ends = {
        "Lowest": min(rows, key=lambda row: row["figure"]),
        "Highest": max(rows, key=lambda row: row["figure"]),
    }
    cells = {name: f"{number(row['figure'])} at {row['case']}" for name, row in ends.items()}
    start = {"Beside": rows[0]["peer"], "Cases": len(rows), "Figure": number(mean) + suffix}
    return start | (cells if len(rows) > 1 else dict.fromkeys(cells, "")) | {"Notes": _notes(rows)}


def _case(row: Record) -> Record:
    cells = {"case": row["case"], row["unit"]: number(row["figure"])}
    cells["quartiles"] = " to ".join(map(number, row["quartiles"]))
    cells |= {
        name: number(row[name]) for name in ("µs", "peer µs", "GFLOP/s", "GB/s") if row.get(name)
    }
    return cells | {"notes": _notes([row])}


def present(run: Record) -> None:
    groups = grouped(run["rows"], "comparison", "peer")
    print("; ".join(f"{k}: {v}" for k, v in (run["hardware"] | run["software"]).items()))
    for names, rows in groups.items():
        print(f"\n## {' beside '.join(filter(None, names))}\n\n{table(list(map(_case, rows)))}")
    totals = [{"Comparison": name} | summary(rows) for (name, _), rows in groups.items()]
    print(f"\n## Geometric means of ratios; the highest of other figures\n\n{table(totals)}")
    for failure in run["failures"]:
        print(f"FAILED: {failure}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("file", type=Path, help="from `benchmarks` or `benchmarks.gpu`")
    if not (path := parser.parse_args().file).is_file():
        parser.error(f"{path} is not a file. Run `python -m benchmarks` to make one.")
    present(load(path))
