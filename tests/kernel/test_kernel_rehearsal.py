"""The model of many cores, and the pool's rehearsal that feeds it. No time is compared."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from benchmarks.many_cores import Model, Task, modelled
from xplinear import linear
from xplinear._kernel import native

X = np.random.default_rng(0).standard_normal((300, 300), np.float32)


@pytest.mark.parametrize("afresh", [False, True])
def test_a_rehearsed_call_gives_its_usual_bits(afresh):
    results = []
    with threadpool_limits(5):
        _, tasks = native.rehearse(lambda: results.extend([linear(X, X), linear(X, X)]), afresh)
    assert {task[:2] for task in tasks} == {(job, seat) for job in range(2) for seat in range(5)}
    assert [Y.tobytes() for Y in results] == 2 * [linear(X, X).tobytes()]


def test_an_error_in_a_rehearsed_call_passes():
    with pytest.raises(ZeroDivisionError):
        native.rehearse(lambda: 1 / 0, False)


def test_one_thread_is_all_serial():
    ((alone, shared),) = modelled([lambda: linear(X, X)], [1, 3], rounds=2)
    assert (len(alone.jobs), len(shared.jobs)) == (0, 1)


def test_the_model_counts_the_serial_part_and_each_jobs_longest_thread():
    even = [Task(0, 0, 2, 9), Task(0, 1, 3, 9)]
    stolen_from = [Task(1, 0, 1, 9), Task(1, 1, 4, 9), Task(1, 1, 2, 5)]
    assert Model(10, [even, stolen_from]).seconds == pytest.approx(10 + 3 + (1 + 5), abs=1e-4)
