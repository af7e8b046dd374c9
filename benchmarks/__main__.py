"""Time xplinear beside its peers, and print each target beside its measured figure.

Every contender gets all the CPUs that this process may use; `taskset` narrows them. The exit status
is 1 if a contender fails or gives a wrong result. A missed target is only reported.
"""

import argparse
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from tqdm import tqdm

from . import catalog, catalog_gpu
from .cases import Case, Linear
from .comparison import Comparison
from .libraries import BACKENDS, GPU_BACKENDS
from .measure import QUICK, Effort, Heat, measure
from .report import present
from .summary import save, summarize

_MOST_QUICK_FLOPS = 2e10


def shape(text: str) -> Linear:
    *leading, n, m = lengths = [int(length) for length in text.split(",")]
    if not leading or min(lengths) < 1:
        raise ValueError(text)
    return Linear(tuple(leading), n, m)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--backend", choices=list(BACKENDS), default="numpy")
    add("--only", nargs="+", default=["*"], metavar="COMPARISON", help="names, or 'frozen-*'")
    add("--case", nargs="+", default=["*"], metavar="LABEL", help="labels, or '16, 768*'")
    add("--shape", nargs="+", type=shape, metavar="ROWS,N,M", help="run these instead of the suite")
    add("--quick", action="store_true", help="few rounds, and none of the longest cases")
    add("--list", action="store_true", help="print the comparisons and their cases, and stop")
    add("--out", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    return parser


def _chosen(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Comparison]:
    shapes = {"given": options.shape} if options.shape else catalog.SHAPES
    offered = catalog.comparisons(options.backend, shapes)
    if options.backend in GPU_BACKENDS:
        offered += catalog_gpu.comparisons(options.backend)
    names = [comparison.name for comparison in offered]
    for pattern in options.only:
        if not any(fnmatch(name, pattern) for name in names):
            parser.error(f"{options.backend} has no comparison {pattern}. It has {' '.join(names)}")

    def is_wanted(case: Case) -> bool:
        is_too_long = options.quick and case.flops > _MOST_QUICK_FLOPS
        return not is_too_long and any(fnmatch(case.label, pattern) for pattern in options.case)

    chosen = [
        comparison.keeping(is_wanted)
        for comparison in offered
        if any(fnmatch(comparison.name, pattern) for pattern in options.only)
        and (not options.shape or "given" in comparison.groups)
    ]
    if not any(comparison.cases for comparison in chosen):
        parser.error("these options leave no case to run. --list alone shows every case.")
    return [comparison for comparison in chosen if comparison.cases]


def _progress(heats: list[Heat]) -> Iterator[Heat]:
    with tqdm(heats, unit="case", leave=False) as bar:
        for heat in bar:
            bar.set_postfix_str(heat[0].label)
            yield heat


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    comparisons = _chosen(parser, options)
    if options.list:
        for comparison in comparisons:
            print(comparison.name, *(case.label for case in comparison.cases), sep="\n    ")
        return 0
    options.out.mkdir(parents=True, exist_ok=True)
    measured = measure(comparisons, QUICK if options.quick else Effort(), _progress)
    run = summarize(options.backend, comparisons, measured)
    path = options.out / f"{options.backend}.json"
    save(run, path)
    present(run, path.with_suffix(""))
    return 1 if measured.failures else 0


if __name__ == "__main__":
    sys.exit(main())
