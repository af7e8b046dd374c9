"""From saved runs to the data file, and from that to the performance page and the README."""

import json
import re
import statistics
from pathlib import Path

from .harness.results import Record, load
from .page import ROWS, Row
from .report import BUSY, grouped, note, table

DATA, PLOT = Path("docs/figures/speed.json"), Path("docs/figures/speed.png")
PAGES = Path("docs/performance.md"), Path("README.md")
# The data file maps a CPU's name to its "setting", xplinear's "version", and the cases' "rows".
Data = dict[str, Record]

_GENERATED = re.compile(r"(<!-- figure: (\S+) -->).*?(<!-- end -->)", re.DOTALL)
_ACCURACY = re.compile("cosine|divergence|error")
_UNMEASURED = "not measured"


def publish(runs: list[Record], root: Path) -> None:
    """The runs replace all that their CPUs had. Other CPUs keep figures of the same version."""
    by_cpu: dict[str, list[Record]] = {}
    for run in sorted(runs, key=lambda run: run["started"]):
        by_cpu.setdefault(_cpu(run["hardware"]), []).append(run)
    fresh = {cpu: _merged(its_runs) for cpu, its_runs in by_cpu.items()}
    versions = {measured["version"] for measured in fresh.values()}
    data = {cpu: its for cpu, its in load(root / DATA).items() if its.get("version") in versions}
    data |= fresh
    texts = {page: rewritten((root / page).read_text(encoding="utf-8"), data) for page in PAGES}
    # A line for each case, so that changes can be read.
    texts[DATA] = json.dumps(data, ensure_ascii=False).replace(' {"comparison"', '\n{"comparison"')
    texts[DATA] += "\n"
    if data:
        _plot(data, root / PLOT)
    for path, text in texts.items():
        (root / path).write_text(text, encoding="utf-8")


def rewritten(text: str, data: Data) -> str:
    """A marked figure is the "table", the "CPUs", or a row's typical gain over those CPUs."""

    def figure(name: str) -> str:
        if name == "table":
            return f"\n\n{_table_and_plot(data) if data else 'No CPU has been measured.'}\n\n"
        if name == "CPUs":
            return "; ".join(data) or _UNMEASURED
        gains = sorted(
            statistics.geometric_mean(each) for each in _gains(ROWS[name], data).values()
        )
        return " to ".join(dict.fromkeys(f"{gain:.1f}x" for gain in gains[:1] + gains[-1:]))

    return _GENERATED.sub(lambda mark: mark[1] + (figure(mark[2]) or _UNMEASURED) + mark[3], text)


def _cpu(hardware: Record) -> str:
    name = re.sub(r"\((R|TM)\)| Processor| CPU| @ \S+", "", hardware["CPU"])
    return f"{name}, {hardware['threads']} threads"


def _merged(runs: list[Record]) -> Record:
    """Of a case that ran twice, the later run counts."""
    saved = grouped([row for run in runs for row in run["rows"]], "comparison", "peer", "case")
    records = [repeats[-1] for repeats in saved.values()]
    for name, row in ROWS.items():
        keys = [(part.name, row.peer, case.label) for part in row.parts() for case in part.cases]
        if missing := [key for key in keys if key not in saved]:
            print(f"Left out {name}: {len(missing)} of {len(keys)} cases have not run")
        # A mean over some of the cases, or over others, would mislead.
        shown = [] if missing else [saved[key][-1] for key in keys]
        records = [each for each in records if each in shown or not row.has(each)]
    if not any(row.has(each) for row in ROWS.values() for each in records):
        raise LookupError("no row of the page has all its cases measured. Run with --page.")
    software = {name: value for run in runs for name, value in run["software"].items()}
    facts = ", ".join(f"{name} {value}" for name, value in sorted(software.items()))
    last = runs[-1]
    setting = f"Caches: {last['hardware']['caches']}. Measured on {last['started'][:10]}"
    rounded = json.loads(json.dumps(records), parse_float=lambda text: float(f"{float(text):.6g}"))
    return {
        "setting": f"{setting} with {facts}.",
        "version": software.get("xplinear"),
        "rows": rounded,
    }


def _records(row: Row, data: Data) -> dict[str, list[Record]]:
    """On each CPU that has any."""
    found = {cpu: list(filter(row.has, measured["rows"])) for cpu, measured in data.items()}
    return {cpu: records for cpu, records in found.items() if records}


def _gains(row: Row, data: Data) -> dict[str, list[float]]:
    return {cpu: [each["figure"] for each in its] for cpu, its in _records(row, data).items()}


def _cell(records: list[Record]) -> str:
    gains = [each["figure"] for each in records]
    worst = f", worst {min(gains):.2f}x" * (len(gains) > 1)
    disturbed = " †" * any(each["busy"] for each in records)
    return f"**{statistics.geometric_mean(gains):.2f}x**{worst}{disturbed}"


def _table_and_plot(data: Data) -> str:
    lines = []
    for row in ROWS.values():
        if found := _records(row, data):
            cells = {cpu: _cell(found[cpu]) if cpu in found else _UNMEASURED for cpu in data}
            every = [each for records in found.values() for each in records]
            notes = [note(every, name) for name in every[0]["notes"] if _ACCURACY.search(name)]
            lines += [{"Work": row.work, "Beside": row.peer, **cells, "Accuracy": "; ".join(notes)}]
    text = table(lines)
    parts = [text, *[f"† During a case, {BUSY}."] * ("†" in text)]
    parts += [f"![The gain on each case of each row](figures/{PLOT.name})"]
    parts += [f"**{cpu}.** {measured['setting']}" for cpu, measured in data.items()]
    return "\n\n".join(parts)


def _plot(data: Data, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    rows = {row: gains for row in reversed(ROWS.values()) if (gains := _gains(row, data))}
    figure = Figure(figsize=(10, 1.4 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, cpu in enumerate(data):
        shift = 0.6 * ((index + 0.5) / len(data) - 0.5)
        points = [
            (gain, place - shift)
            for place, gains in enumerate(rows.values())
            for gain in gains.get(cpu, [])
        ]
        axes.scatter([x for x, _ in points], [y for _, y in points], s=18, alpha=0.6, label=cpu)
    axes.set(xlabel="times the peer's speed; a point for each case", xscale="log")
    axes.set_yticks(range(len(rows)), [f"{r.work} / {r.peer}".replace("`", "") for r in rows])
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=""
    )
    axes.grid(axis="y", alpha=0.3)
    axes.axvline(1, color="gray")
    figure.legend(loc="outside upper right", frameon=False)
    figure.savefig(path, dpi=90)
