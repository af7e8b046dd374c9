"""The benchmark harness's own logic. No time is compared with anything."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import catalog, catalog_gpu
from benchmarks.harness import contenders, libraries, results
from benchmarks.harness.cases import (
    AttentionGradients,
    Linear,
    WrongResultError,
    bare,
    check,
)
from benchmarks.harness.comparison import Comparison, Contender, Reporting, Team
from benchmarks.harness.libraries import BACKENDS, GPU_BACKENDS
from benchmarks.harness.measure import Effort, measure
from benchmarks.harness.trial import Trial
from benchmarks.operations import attention, masks

OURS, TYPED = catalog.linear_on("numpy"), catalog.typed_on("numpy")
FLAT = Contender("flat", contenders.flattened)
SMALL, LARGE = Linear((3,), 5, 7), Linear((10, 100), 5, 7)
measures = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks' runner needs Linux")


def rows_of(peers, seconds, unit="x the speed", case=SMALL):
    """Given each contender's time in each round."""
    rounds = {contender: [{"seconds": t} for t in times] for contender, times in seconds.items()}
    return results.rows(Comparison("c", "A call", OURS, peers, [case], unit), case, rounds)


def assert_right(contender, case):
    view = contender.view(case)
    parts, _ = Trial(contender, case).result()
    assert parts
    check(parts, view.answers(), view.storage or view.precision)


def test_ratios_are_taken_within_rounds():
    (row,) = rows_of([TYPED], {OURS: [1, 10, 100], TYPED: [2, 40, 100]})
    assert row["figure"] == pytest.approx(2)  # the ratio of the medians is 4
    assert row["quartiles"] == pytest.approx([1.5, 3])


@pytest.mark.parametrize(("flat", "best"), [(4, 2), (20, 5)])
def test_a_team_is_as_fast_as_its_fastest_member(flat, best):
    rows = rows_of([TYPED, Team("best", (TYPED, FLAT))], {OURS: [2], TYPED: [10], FLAT: [flat]})
    assert [row["figure"] for row in rows] == pytest.approx([5, best])


def test_a_team_that_lost_a_member_gets_no_figure():
    rows = rows_of([TYPED, Team("best", (TYPED, FLAT))], {OURS: [2], TYPED: [10]})
    assert [row["peer"] for row in rows] == [TYPED.name]


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 0.0])
def test_a_wrong_last_element_is_caught(wrong):
    X, W, b = LARGE.operands()
    Y = X @ W.T + b
    check([LARGE.checked_part(Y)], LARGE.answers(), "float32")
    Y[-1, -1, -1] = wrong
    with pytest.raises(WrongResultError, match="off by"):
        check([LARGE.checked_part(Y)], LARGE.answers(), "float32")


def test_a_result_that_only_broadcasts_is_caught():
    with pytest.raises(WrongResultError, match="shapes"):
        check([np.ones((1, 3))], [np.ones((2, 3))], "float32")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("activation", [None, "relu", "gelu_tanh"])
def test_numpy_at_its_best_is_right(dtype, activation):
    assert_right(FLAT, replace(LARGE, dtype=dtype, activation=activation))


def test_the_last_positions_are_enough_to_check_attention_gradients():
    case = AttentionGradients(100, 100, heads=2, depth=8)
    assert_right(Contender("vjp", contenders.attention_vjp), case)


@pytest.mark.parametrize("is_packed", [False, True])
def test_attention_under_masks_is_right(is_packed):
    assert_right(masks.MASKED, masks.Masked(12, 12, 2, 8, (5, 7), is_packed))


@pytest.mark.parametrize("is_causal", [False, True])
def test_rounded_attention_is_right(is_causal):
    case = attention.Rounded(70, 70, 2, 16, is_causal)
    assert_right(Contender("rounded", attention.rounding), case)


def test_a_call_may_report_its_own_time():
    reading = {"seconds": 7.0, "tasks": 3}
    contender = Contender("own clock", lambda *_: Reporting(lambda: ([], reading)))
    assert Trial(contender, SMALL).time(1e-9) == reading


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


@measures
def test_a_wrong_contender_is_reported_and_not_timed():
    wrong = Contender("no bias", contenders.bare_product)
    peers, run = [wrong, replace(wrong, name="bare", variant=bare)], results.new_run()
    measure(run, [Comparison("c", "", OURS, peers, [SMALL])], Effort(0.001, 0, fewest_rounds=2))
    assert [failure.split(":")[0] for failure in run["failures"]] == [f"no bias on {SMALL.label}"]
    assert [row["peer"] for row in run["rows"]] == ["bare"]


@measures
def test_running_out_of_time_is_reported():
    run = results.new_run()
    measure(run, [Comparison("c", "", OURS, [], [SMALL])], Effort(), seconds=0)
    assert run["failures"] == ["the time ran out with 1 of 1 cases left"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_comparisons_and_their_cases_have_names_of_their_own(backend):
    comparisons = catalog.on_backend(backend)
    comparisons += catalog_gpu.comparisons(backend) if backend in GPU_BACKENDS else []
    assert len({comparison.name for comparison in comparisons}) == len(comparisons)
    for comparison in comparisons:
        assert len({case.label for case in comparison.cases}) == len(comparison.cases) > 0


@measures
def test_a_quantized_layer_has_its_error_beside_its_speed():
    ours, run = Contender("frozen", contenders.frozen, storage="int8"), results.new_run()
    measure(run, [Comparison("c", "", ours, [TYPED], [LARGE])], Effort(0.001, 0, fewest_rounds=1))
    (row,) = run["rows"]
    assert 0.05 < row["notes"]["error, %"] < 2
    assert row["peer notes"] == {}
