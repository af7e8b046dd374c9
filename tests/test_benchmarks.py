"""The benchmark harness's own logic. No time is compared with anything."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import catalog, catalog_gpu, contenders, libraries
from benchmarks.cases import AttentionGradients, Linear, WrongResultError, check
from benchmarks.comparison import Comparison, Target, speed
from benchmarks.contenders import Contender
from benchmarks.libraries import BACKENDS, GPU_BACKENDS
from benchmarks.measure import Effort, Measurements, measure
from benchmarks.summary import summarize
from benchmarks.trial import Trial

OURS, THEIRS = catalog.linear_on("numpy"), catalog.own_spelling("numpy")
SMALL, LARGE = Linear((3,), 5, 7), Linear((10, 100), 5, 7)


def summary_of(comparison, microseconds, other_load=0.0):
    """The first group's record, given each (case, contender)'s time in each round."""
    measured = Measurements()
    for (case, contender), times in microseconds.items():
        key = (case, "time"), contender
        measured.rounds[key] = [{"seconds": t / 1e6, "host_seconds": t / 1e6} for t in times]
        measured.errors[key] = 0.0
        measured.other_load[key[0]] = other_load
    return summarize("numpy", [comparison], measured)["comparisons"][0]["groups"][0]


def verdicts(group):
    return [target["verdict"] for target in group["targets"]]


def test_ratios_are_taken_within_rounds():
    comparison = Comparison("c", OURS, [THEIRS], {"all": [SMALL, LARGE]}, speed(3.9, 2.1))
    times = {
        (SMALL, OURS): [1, 10, 100],
        (SMALL, THEIRS): [2, 40, 100],  # the ratio of the medians is 4
        (LARGE, OURS): [5, 5, 5],
        (LARGE, THEIRS): [40, 40, 40],
    }
    group = summary_of(comparison, times)
    assert [case["median"] for case in group["cases"]] == pytest.approx([2, 8])
    assert group["cases"][0]["quartiles"] == pytest.approx([1.5, 3])
    assert [target["measured"] for target in group["targets"]] == pytest.approx([4, 2])
    assert verdicts(group) == ["met", "missed"]


@pytest.mark.parametrize(("together", "verdict"), [(14, "met"), (16, "missed")])
def test_the_times_of_several_peers_are_added(together, verdict):
    both = Contender("both", contenders.linear_then_numpy)
    targets = [Target("highest", 1.5)]
    comparison = Comparison("c", both, [OURS, THEIRS], {"all": [SMALL]}, targets, "x the time")
    times = {(SMALL, both): [together], (SMALL, OURS): [3], (SMALL, THEIRS): [7]}
    group = summary_of(comparison, times)
    assert group["cases"][0]["median"] == pytest.approx(together / 10)
    assert verdicts(group) == [verdict]


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"), [(4.5, 3, "met"), (5.5, 3, "missed"), (1030, 1000, "met")]
)
def test_a_tiny_call_is_forgiven_a_few_microseconds(ours, theirs, verdict):
    comparison = Comparison("c", OURS, [THEIRS], {"all": [SMALL]}, [Target("lowest", 0.95, 2)])
    times = {(SMALL, OURS): [ours], (SMALL, THEIRS): [theirs]}
    assert verdicts(summary_of(comparison, times)) == [verdict]


@pytest.mark.parametrize(("other_load", "disturbed"), [(0.02, []), (0.5, [SMALL.label])])
def test_a_case_timed_on_a_busy_machine_is_marked(other_load, disturbed):
    comparison = Comparison("c", OURS, [THEIRS], {"all": [SMALL]})
    group = summary_of(comparison, {(SMALL, OURS): [1], (SMALL, THEIRS): [9]}, other_load)
    assert group["disturbed"] == disturbed


def test_no_target_is_met_with_a_case_missing():
    comparison = Comparison("c", OURS, [THEIRS], {"all": [SMALL, LARGE]}, speed(1, 1))
    group = summary_of(comparison, {(SMALL, OURS): [1], (SMALL, THEIRS): [9], (LARGE, OURS): [1]})
    assert verdicts(group) == ["incomplete", "incomplete"]
    assert group["not measured"] == [LARGE.label]


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 0.0])
def test_a_wrong_last_element_is_caught(wrong):
    X, W, b = LARGE.operands()
    Y = X @ W.T + b
    assert check([LARGE.checked_part(Y)], LARGE.answers(), "float32") < 1e-6
    Y[-1, -1, -1] = wrong
    with pytest.raises(WrongResultError, match="off by"):
        check([LARGE.checked_part(Y)], LARGE.answers(), "float32")


def test_a_result_that_only_broadcasts_is_caught():
    with pytest.raises(WrongResultError, match="shapes"):
        check([np.ones((1, 3))], [np.ones((2, 3))], "float32")


def test_the_last_positions_are_enough_to_check_attention_gradients():
    case = AttentionGradients(100, 100, heads=2, depth=8)
    results = Trial(Contender("vjp", contenders.attention_gradients), case).result()
    assert check(results, case.answers(), "float32") < 1e-5


def test_calls_rotate_over_operands_that_exceed_the_cache(monkeypatch):
    library = libraries.Library(np, np.copy, rotated_bytes=10_000, most_calls=100)
    monkeypatch.setattr(libraries, "load", lambda backend: library)
    seen = {}

    def prepare(case, library, *operands):
        return lambda: seen.update({id(operand): operand.nbytes for operand in operands})

    trial = Trial(Contender("spy", prepare), SMALL)
    for _ in range(100):
        trial.time(1e-9)
    assert sum(seen.values()) > library.rotated_bytes


def test_a_wrong_contender_is_reported_and_not_timed():
    # The formula of one activation, on a case with another.
    case, wrong = replace(SMALL, activation="relu"), Contender("gelu", contenders.careful_gelu_tanh)
    comparison = Comparison("c", OURS, [wrong], {"all": [case]})
    measured = measure([comparison], Effort(0.001, 0, fewest_rounds=2))
    assert [failure.split(":")[0] for failure in measured.failures] == [f"gelu on {case.label}"]
    assert {key[1]: len(rounds) for key, rounds in measured.rounds.items()} == {OURS: 2}


def test_running_out_of_time_is_reported():
    measured = measure([Comparison("c", OURS, [], {"all": [SMALL]})], Effort(), seconds=0)
    assert measured.failures == ["the time ran out with 1 of 1 cases left"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_target_has_cases_and_every_comparison_its_own_name(backend):
    comparisons = catalog.comparisons(backend)
    comparisons += catalog_gpu.comparisons(backend) if backend in GPU_BACKENDS else []
    assert len({comparison.name for comparison in comparisons}) == len(comparisons)
    for comparison in comparisons:
        assert all(comparison.groups.values())
        assert {target.group for target in comparison.targets} <= {None, *comparison.groups}
