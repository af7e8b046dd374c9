"""Time xplinear beside its peers, and save the figures.

Every contender gets all the CPUs that this process may use; `taskset` narrows them. The exit status
is 1 if a contender fails or gives a wrong result.
"""

import argparse
import functools
import sys
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from tqdm import tqdm

from . import catalog, catalog_gpu, page
from .harness import results
from .harness.cases import Linear
from .harness.comparison import Comparison
from .harness.libraries import BACKENDS, GPU_BACKENDS
from .harness.measure import Effort, measure
from .harness.worker import ROOT
from .publish import DATA, PAGES, publish
from .report import present

_QUICK, _MOST_QUICK_FLOPS = Effort(0.01, 0.06, 3), 1e10


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, sets = parser.add_argument, ", ".join(catalog.SETS)
    add("--backend", choices=list(BACKENDS), help="its comparisons; default: numpy")
    add("--only", nargs="+", metavar="NAME", help=f"comparisons, 'frozen-*', or a set: {sets}")
    add("--page", nargs="*", metavar="ROW", help="what docs/performance.md shows, or some rows")
    add("--case", nargs="+", default=["*"], metavar="LABEL", help="labels, or '16, 768*'")
    add("--shape", nargs="+", type=catalog.shape, metavar="ROWS,N,M", help="in place of the cases")
    add("--quick", action="store_true", help="few rounds, no long case, and never published")
    add("--longer", type=float, default=1, metavar="FACTOR", help="time each case this much longer")
    add("--list", action="store_true", help="print the comparisons and their cases, and stop")
    add("--publish", action="store_true", help="run nothing: put DIR's runs in docs/performance.md")
    add("--out", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    return parser


def _named(options: argparse.Namespace) -> list[Comparison]:
    if options.page is not None:
        if options.only or options.backend:
            raise LookupError("--page chooses the comparisons. Leave out --only and --backend.")
        return page.comparisons(options.page or ["*"])
    offered = []
    if backend := options.backend or (None if options.only or options.list else "numpy"):
        offered = catalog.on_backend(backend)
        offered += catalog_gpu.comparisons(backend) if backend in GPU_BACKENDS else []
    return catalog.named(options.only or ["*"], offered)


def _chosen(options: argparse.Namespace) -> list[Comparison]:
    chosen = []
    for each in _named(options):
        cases, first = each.cases, each.cases[0]
        if options.shape:
            like = {"dtype": first.dtype, "activation": getattr(first, "activation", None)}
            cases = [replace(shape, **like) for shape in options.shape if type(first) is Linear]
        cases = [case for case in cases if any(fnmatch(case.label, p) for p in options.case)]
        if cases := [case for case in cases if not options.quick or case.flops < _MOST_QUICK_FLOPS]:
            chosen.append(replace(each, cases=cases))
    if not chosen:
        raise LookupError("these options leave no case to run. --list alone shows every case.")
    return chosen


def _publish(folder: Path) -> None:
    if not (runs := list(map(results.load, folder.glob("run-*.json")))):
        raise LookupError(f"{folder} has no run to publish. Run with --page, without --quick.")
    publish(runs, ROOT)
    print("Wrote", DATA, *PAGES)


def main() -> int:
    options = (parser := _parser()).parse_args()
    try:
        if options.publish:
            _publish(options.out)
            return 0
        comparisons = _chosen(options)
    except LookupError as error:
        parser.error(str(error))
    if options.list:
        for each in comparisons:
            print(f"{each.name}: {each.title}", *(case.label for case in each.cases), sep="\n    ")
        return 0
    effort, run = _QUICK if options.quick else Effort(), results.new_run()
    effort = replace(effort, seconds_a_contender=options.longer * effort.seconds_a_contender)
    name = "quick" if options.quick else "run-" + run["started"].replace(":", "")
    try:
        measure(run, comparisons, effort, functools.partial(tqdm, unit="case", leave=False))
    finally:  # an interrupted run keeps the cases that it finished
        results.save(run, path := options.out / f"{name}.json")
        present(run)
        print(f"Saved {path}")
    return 1 if run["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
