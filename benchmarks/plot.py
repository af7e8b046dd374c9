"""A panel for each comparison: every case's median, with its quartiles and the target."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from .summary import Record

_COLUMNS = 3
_INCHES_A_CASE = 0.15
_CASES_A_HEADING = 6  # the room that a title and an axis take


def plot(run: Record, path: Path) -> None:
    panels = sorted(filter(_count, run["comparisons"]), key=_count, reverse=True)
    columns: list[list[Record]] = [[] for _ in range(max(min(_COLUMNS, len(panels)), 1))]
    for comparison in panels:
        min(columns, key=_height).append(comparison)
    inches = 6 * len(columns), 1 + _INCHES_A_CASE * max(map(_height, columns))
    figure = Figure(figsize=inches, layout="constrained")
    device = run["software"].get("GPU") or "{CPU}, {threads} threads".format(**run["hardware"])
    figure.suptitle(f"xplinear on {run['backend']}: {device}")
    parts = figure.subfigures(1, len(columns), squeeze=False)[0]
    for part, column in zip(parts, filter(None, columns), strict=False):
        heights = [_count(comparison) + 1 for comparison in column]
        axes = part.subplots(len(column), squeeze=False, height_ratios=heights)[:, 0]
        for panel, comparison in zip(axes, column, strict=True):
            _draw(panel, comparison)
    figure.savefig(path, dpi=100)


def _count(comparison: Record) -> int:
    return sum(len(group["cases"]) for group in comparison["groups"])


def _height(column: list[Record]) -> int:
    return sum(_count(comparison) + _CASES_A_HEADING for comparison in column)


def _draw(panel: Any, comparison: Record) -> None:
    labels: list[str] = []
    for index, group in enumerate(comparison["groups"]):
        cases, color = group["cases"], f"C{index}"
        places = range(len(labels), len(labels) + len(cases))
        labels += [case["case"] for case in cases]
        panel.plot([case["median"] for case in cases], places, "o", color=color, markersize=4)
        lows, highs = ([case["quartiles"][side] for case in cases] for side in (0, 1))
        panel.hlines(places, lows, highs, color=color)
        for target in group["targets"]:
            if target["statistic"] in ("lowest", "highest"):
                panel.vlines(target["bound"], places.start - 0.5, places.stop - 0.5, "C3", "dashed")
    if comparison["unit"].startswith("x"):
        panel.axvline(1, color="gray", linewidth=0.8)
    if comparison["unit"].startswith("x") and panel.get_xlim()[1] > 4:
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        panel.xaxis.set_minor_formatter(NullFormatter())
    panel.set_yticks(range(len(labels)), labels)
    panel.set_ylim(len(labels) - 0.5, -0.5)
    panel.tick_params(labelsize=8)
    panel.set_title(f"{comparison['name']}: {comparison['subject']}", fontsize=10)
    peer = f" of {comparison['peer']}" if comparison["peer"] else ""
    panel.set_xlabel(comparison["unit"] + peer, fontsize=8)
