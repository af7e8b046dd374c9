"""Running a model with frozen weights in place of its own, which are kept and put back."""

import contextlib
import glob
import sys
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from ..convert import conversion, freezing
from ..convert.ties import Tie, find_ties
from ..huggingface.folders import targets_to_quantize
from ..weights.wrapper import pattern_of
from .outputs import distance, tensors_in
from .table import Comparison, Cost

# A quick call is timed again and again, for this long. Progress shows after the second.
_TIMING_SECONDS, _QUIET_SECONDS = 0.1, 2.0

Run = Callable[[Any], Any]


@torch.no_grad()  # type: ignore[untyped-decorator]
def compare(model: nn.Module, run: Run, storages: list[Any], skip: list[str]) -> Comparison:
    ties = find_ties(model, targets_to_quantize(model, skip), True)
    every_options = [(storage, freezing.is_quantized(storage)) for storage in storages]
    for options in every_options:
        freezing.check_options(*options, True)
        for tie in ties:
            freezing.check_values(tie, options)
    if not callable(run):
        raise TypeError("run must be a function of the model, such as `lambda model: model(X)`.")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy modules, which run would change. Call it once first.")
    comparison, show = Comparison(), _progress()
    with _restoring(model):
        wanted = tensors_in(run(model))
        show("timing the model as it is")
        again, seconds = _timed(model, run)
    if noise := distance(again, wanted).error:
        comparison.note = (
            f"The outputs differ by {noise:.2%} from run to run, or are not finite, and each error "
            "includes that. Call model.eval() first, and do not sample."
        )
        warnings.warn(comparison.note, stacklevel=4)
    del again
    patterns = _patterns(ties)

    def cost(options: tuple[Any, bool]) -> Cost:
        show(f"freezing as {options[0]}")
        weights = {
            tie[0][1].key: nn.Parameter(freezing.frozen(tie, options), False) for tie in ties
        }
        with _frozen(model, weights, skip):
            run(model)  # the first call makes plans
            found, frozen_seconds = _timed(model, run)
            whole, nbytes = distance(found, wanted), conversion.nbytes(model)
        errors = {}
        for number, pattern in enumerate(patterns if whole.error else (), 1):
            show(f"{options[0]} without {pattern} ({number} of {len(patterns)})")
            with _frozen(model, weights, [*skip, pattern]):
                errors[pattern] = distance(tensors_in(run(model)), wanted).error
        worst = sorted(
            (each for each in errors if errors[each] < whole.error), key=errors.__getitem__
        )
        return Cost(*whole, seconds / frozen_seconds, nbytes, worst)

    comparison.update({options[0]: cost(options) for options in every_options})
    return comparison


def _timed(model: nn.Module, run: Run) -> tuple[list[torch.Tensor], float]:
    times: list[float] = []
    while sum(times) < _TIMING_SECONDS and len(times) < 20:
        start = time.perf_counter()
        result = run(model)
        times.append(time.perf_counter() - start)
    return tensors_in(result), min(times)


def _patterns(ties: list[Tie]) -> list[str]:
    """One for the modules whose names differ only in their blocks' numbers, and for no others."""
    names = {glob.escape(tie[0][0].name): tie[0][0].name for tie in ties}
    groups: dict[str, list[str]] = {}
    for escaped, name in names.items():
        groups.setdefault(pattern_of(escaped), []).append(name)

    def exact(pattern: str) -> str:
        matches = sum(fnmatchcase(name, pattern) for name in names.values())
        return pattern if matches == len(groups[pattern]) else pattern.replace("*.", "*[0-9].")

    return [
        glob.escape(group[0]) if len(group) == 1 else exact(key) for key, group in groups.items()
    ]


@contextlib.contextmanager
def _frozen(model: nn.Module, weights: dict[str, Any], skip: list[str]) -> Iterator[None]:
    with _restoring(model):
        targets = targets_to_quantize(model, skip)
        for tie in find_ties(model, targets, True):
            for _, slot in tie:
                slot.held[slot.attribute] = weights[tie[0][1].key]
        conversion.convert(model, targets)
        yield


@contextlib.contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """With the hooks that a first call may install, and the buffers that training changes."""
    modules = (each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule))
    classes = [(module, type(module)) for module in modules]
    dicts = [
        (held, dict(held))
        for module, _ in classes
        for held in (vars(module), *vars(module).values())
        if type(held) in (dict, OrderedDict)
    ]
    trained = (module for module, _ in classes if module.training)
    buffers = [(each, each.clone()) for module in trained for each in module.buffers(False)]
    try:
        yield
    finally:
        for module, kind in classes:
            module.__class__ = kind
        for held, before in dicts:
            held.clear()
            held.update(before)
        for buffer, before in buffers:
            buffer.data.copy_(before)


def _progress() -> Callable[[str], None]:
    start = time.monotonic()

    def show(step: str) -> None:
        if time.monotonic() - start > _QUIET_SECONDS:
            print(f"compare: {step}", file=sys.stderr, flush=True)

    return show
