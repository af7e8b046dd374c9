"""Write saved runs into docs/performance.md: a table for each CPU, and a plot of the latest."""

import re
from pathlib import Path

from .comparison import Comparison
from .report import grouped, summary, table
from .results import Record

_START, _END = "<!-- generated: start -->", "<!-- generated: end -->"
_PLOT = "figures/speed.png"


def publish(runs: list[Record], comparisons: list[Comparison], page: Path) -> None:
    """Of a case that ran twice the later run counts. CPUs that have no run keep their tables."""
    before, generated, after = re.split(f"{_START}|{_END}", page.read_text(encoding="utf-8"))
    sections = dict(re.findall(r"^### (.*?)\n\n(.*?\|)\n\n", generated, re.MULTILINE | re.DOTALL))
    by_cpu: dict[str, list[Record]] = {}
    for run in sorted(runs, key=lambda run: run["started"]):
        cpu = "{CPU}, {threads} threads".format(**run["hardware"])
        by_cpu[cpu] = [*by_cpu.pop(cpu, []), run]
    for cpu, its_runs in by_cpu.items():
        if not (groups := _complete_groups(its_runs, comparisons)):
            raise LookupError(f"no comparison of the page has all its cases measured on {cpu}.")
        last, software = (
            its_runs[-1],
            {k: v for run in its_runs for k, v in run["software"].items()},
        )
        facts = ", ".join(f"{name} {value}" for name, value in sorted(software.items()))
        rows = [{"Call": title} | summary(rows) for (title, _), rows in groups.items()]
        setting = f"Caches: {last['hardware']['caches']}. Measured on {last['started'][:10]}"
        sections[cpu] = f"{setting} with {facts}.\n\n{table(rows)}"
    _plot(groups, cpu, page.parent / _PLOT)
    body = "".join(f"### {cpu}\n\n{text}\n\n" for cpu, text in sections.items())
    image = f"![The range of speed-ups over each comparison's cases]({_PLOT})"
    page.write_text(f"{before}{_START}\n\n{body}{image}\n\n{_END}{after}", encoding="utf-8")


def _complete_groups(
    runs: list[Record], comparisons: list[Comparison]
) -> dict[tuple[str, str], list[Record]]:
    """By title and peer. A mean over some of the cases would mislead, so those are left out."""
    saved = grouped([row for run in runs for row in run["rows"]], "comparison", "peer", "case")
    groups = {}
    for each in comparisons:
        for peer in [peer.name for peer in each.peers] or [""]:
            keys = [(each.name, peer, case.label) for case in each.cases]
            if missing := [key for key in keys if key not in saved]:
                print(
                    f"Left out {each.name} {peer}: {len(missing)} of {len(keys)} cases have not run"
                )
            else:
                groups[each.title, peer] = [saved[key][-1] for key in keys]
    return groups


def _plot(groups: dict[tuple[str, str], list[Record]], cpu: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    speeds = {
        f"{title} / {peer}".replace("`", ""): [row["figure"] for row in rows]
        for (title, peer), rows in reversed(groups.items())
        if rows[0]["unit"] == "x the speed" and len(rows) > 1
    }
    figure = Figure(figsize=(10, 1.2 + 0.24 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    if speeds:
        axes.boxplot(
            speeds.values(), tick_labels=list(speeds), whis=(0, 100), orientation="horizontal"
        )
    axes.set(title=cpu, xlabel="times the peer's speed: range, quartiles and median", xscale="log")
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=""
    )
    axes.axvline(1, color="gray")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=80)
