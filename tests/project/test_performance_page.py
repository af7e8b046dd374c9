"""The performance page and the README's figures follow from the committed measurements."""

from pathlib import Path

import pytest

from benchmarks import page
from benchmarks.harness import results

pytest.importorskip("tabulate")
from benchmarks import publish

ROOT = Path(__file__).parents[2]
MARKED = "Before <!-- figure: smollm-decode -->?<!-- end --> after\n"


@pytest.mark.parametrize("path", publish.PAGES, ids=str)
def test_the_published_figures_agree_with_the_data(path):
    text = (ROOT / path).read_text(encoding="utf-8")
    assert "<!-- figure: " in text
    assert text == publish.rewritten(text, results.load(ROOT / publish.DATA))


def test_the_table_fits_a_screen_and_each_row_is_a_gain_that_can_be_measured():
    assert len({(row.work, row.peer) for row in page.ROWS.values()}) == len(page.ROWS) <= 26
    for each in page.comparisons(["*"]):
        assert (len(each.peers), each.unit) == (1, "x the speed"), each.name
        assert each.cases, each.name


def test_an_unknown_row_is_refused():
    with pytest.raises(LookupError, match="no row nothing"):
        page.comparisons(["numpy", "nothing"])


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "_plot", lambda *_: None)
    results.save({}, tmp_path / publish.DATA)
    (tmp_path / "README.md").write_text(MARKED)
    (tmp_path / "docs/performance.md").write_text("<!-- figure: table --><!-- end -->")
    return tmp_path


def run(cpu, day, name, *gains, busy=False):
    """With those gains on the first cases of a row."""
    (part,) = page.comparisons([name])
    rows = [
        {"comparison": part.name, "peer": part.peers[0].name, "case": case.label, "figure": gain}
        | {"notes": {"least cosine": 1 - gain / 1e4}, "peer notes": {"least cosine": 0.9}}
        | {"busy": busy}
        for case, gain in zip(part.cases, gains, strict=False)
    ]
    hardware = {"CPU": cpu, "threads": "2", "caches": ""}
    return {"started": f"2030-01-0{day}", "rows": rows, "software": {}, "hardware": hardware}


def cells(root):
    lines = (root / "docs/performance.md").read_text(encoding="utf-8").splitlines()
    header, _, *rows = [line.strip("|").split("|") for line in lines if line.startswith("|")]
    return [[cell.strip() for cell in row[2:]] for row in (header, *rows)]


def test_each_cpu_has_a_column_and_the_readme_their_range(root):
    on_a = [run("A(R)", 1, "smollm-decode", 3), run("A(R)", 2, "compiled-short", 2, 8)]
    publish.publish(on_a, root)
    assert (root / "README.md").read_text() == MARKED.replace("?", "3.0x")
    publish.publish([run("B", 1, "smollm-decode", 2, busy=True)], root)
    assert (root / "README.md").read_text() == MARKED.replace("?", "2.0x to 3.0x")
    assert cells(root) == [
        ["A, 2 threads", "B, 2 threads", "Accuracy"],
        ["**3.00x**", "**2.00x** †", "least cosine: 0.9997 (0.9000)"],
        ["**4.00x**, worst 2.00x", "not measured", "least cosine: 0.9992 (0.9000)"],
    ]


def test_the_later_run_counts_and_replaces_what_its_cpu_had(root):
    publish.publish([run("A", 1, "smollm-decode", 3)], root)
    publish.publish([run("A", 5, "compiled-short", 2), run("A", 4, "compiled-short", 50, 8)], root)
    assert [row[0] for row in cells(root)[1:]] == ["**4.00x**, worst 2.00x"]
    assert (root / "README.md").read_text() == MARKED.replace("?", "not measured")


def test_a_row_with_a_case_missing_is_left_out(root):
    partial = run("A", 1, "compiled-short", 2)
    with pytest.raises(LookupError, match="all its cases"):
        publish.publish([partial], root)
    assert (root / "README.md").read_text() == MARKED
    publish.publish([partial, run("A", 2, "smollm-decode", 3)], root)
    assert [row[0] for row in cells(root)[1:]] == ["**3.00x**"]


def test_a_new_version_drops_the_figures_of_the_last(root):
    publish.publish([run("A", 1, "smollm-decode", 3) | {"software": {"xplinear": "1"}}], root)
    publish.publish([run("B", 2, "smollm-decode", 2) | {"software": {"xplinear": "2"}}], root)
    assert (root / "README.md").read_text() == MARKED.replace("?", "2.0x")
