"""examples/embed.py on CuPy against the same on NumPy. It needs neither torch nor transformers."""

import pytest

pytestmark = pytest.mark.only("cupy")


def test_the_demo_ranks_as_on_numpy(run_example):
    def ranking(backend):
        done = run_example("embed.py", "--backend", backend)
        assert done.returncode == 0, done.stderr
        assert f"float32 on {backend}" in done.stderr
        lines = [line.split(maxsplit=1) for line in done.stdout.splitlines()]
        return [text for _, text in lines], [float(score) for score, _ in lines]

    (order, scores), (expected_order, expected_scores) = ranking("cupy"), ranking("numpy")
    assert len(order) == 4
    assert order == expected_order
    assert scores == pytest.approx(expected_scores, abs=1.5e-3)  # one step of the printed digits
