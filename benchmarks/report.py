"""Tables and a plot from saved results: `python -m benchmarks.report results/numpy.json`."""

import argparse
import json
from pathlib import Path
from typing import Any

from tabulate import tabulate

from .libraries import GPU_BACKENDS
from .plot import plot
from .summary import Record

_COLUMNS = ["µs", "peer µs", "extra µs", "GFLOP/s", "GB/s"]
_LIMIT_COLUMNS = {"FMA peak": ["peer GFLOP/s"], "read bandwidth": ["peer GB/s"]}
_GPU_COLUMNS = ["µs", "peer µs", "extra µs", "host µs", "peer host µs", "TFLOP/s", "GB/s"]
_GPU_COLUMNS += ["% of peak", "% of bandwidth"]


def present(run: Record, stem: Path) -> None:
    """Print the tables, and save them and the plot beside the JSON."""
    text = "\n\n".join(_sections(run)) + "\n"
    print(text)
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    plot(run, stem.with_suffix(".png"))
    print(f"Saved {stem}.md and {stem}.png")


def _sections(run: Record) -> list[str]:
    facts = "; ".join(f"{k}: {v}" for k, v in (run["hardware"] | run["software"]).items())
    sections = [f"# {run['backend']}: `{run['command']}`, {run['date']}", facts]
    if run["ceilings"]:
        rates = (f"{_number(rate)} {unit}" for unit, rate in run["ceilings"].items())
        sections += [f"Ceilings: {', '.join(rates)}"]
    for comparison in run["comparisons"]:
        beside = f" beside {comparison['peer']}" if comparison["peer"] else ""
        sections += [f"## {comparison['name']}: {comparison['subject']}{beside}"]
        sections += [_cases(run, comparison)]
    sections += ["## Targets", _targets(run)]
    if any(group["disturbed"] for each in run["comparisons"] for group in each["groups"]):
        sections += [
            "(*) Other programs used the CPUs meanwhile. Run these again on an idle machine."
        ]
    return sections + [f"FAILED: {failure}" for failure in run["failures"]]


def _cases(run: Record, comparison: Record) -> str:
    on_gpu = run["backend"] in GPU_BACKENDS or run["ceilings"]
    columns = _GPU_COLUMNS if on_gpu else _COLUMNS + _LIMIT_COLUMNS.get(comparison["peer"], [])
    rows = []
    for group in comparison["groups"]:
        for case in group["cases"]:
            row = {"group": group["name"], "case": case["case"]}
            row[comparison["unit"]] = _number(case["median"])
            if case["case"] in group["disturbed"]:
                row["case"] += " (*)"
            if case["rounds"] > 1:
                row["quartiles"] = " to ".join(map(_number, case["quartiles"]))
            rows.append(row | {name: _number(case[name]) for name in columns if case.get(name)})
        rows += [
            {"group": group["name"], "case": label, comparison["unit"]: "not measured"}
            for label in group["not measured"]
        ]
    return _table(rows)


def _targets(run: Record) -> str:
    rows = []
    for comparison in run["comparisons"]:
        for group in comparison["groups"]:
            start = {"comparison": comparison["name"], "group": group["name"]}
            untargeted = [
                {"statistic": name, "measured": group["figures"][name]}
                for name in ("geometric mean", "lowest")
                if name in group["figures"] and (name != "lowest" or len(group["cases"]) > 1)
            ]
            for target in group["targets"] or untargeted:
                unit = "" if "µs" in target["statistic"] else comparison["unit"]
                measured = target["measured"]
                figure = "" if measured is None else f"{_number(measured)} {unit}"
                row = start | {"statistic": target["statistic"], "measured": figure}
                row["measured"] += " (*)" if group["disturbed"] else ""
                rows.append(row | {name: target.get(name) for name in ("target", "verdict")})
    return _table(rows)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"


def _table(rows: list[dict[str, Any]]) -> str:
    return str(tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="from `benchmarks` or `benchmarks.gpu`")
    path = parser.parse_args().results
    if not path.is_file():
        parser.error(f"{path} is not a file. Run `python -m benchmarks` to make one.")
    saved = json.loads(path.read_text(encoding="utf-8"))
    if "runs" not in saved:
        present(saved, path.with_suffix(""))
    for run in saved.get("runs", []):
        present(run, path.with_name(f"{path.stem}-{run['backend']}"))


if __name__ == "__main__":
    main()
