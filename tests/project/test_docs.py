"""The code in README.md and docs/ runs, and their relative links lead somewhere.

A page's python blocks run as one script on NumPy. Those after a line such as
`<!-- backend: torch -->` make a script of their own, which runs on that backend.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from backends import BACKENDS
from pages import FENCE, scripts

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name(page):
    return page.relative_to(ROOT).as_posix()


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The fragments that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ +(.*?) *$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.only(*scripts(page)), id=name(page))
        for page in PAGES
        if scripts(page)
    ],
)
def test_code_runs(xp, page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(scripts(page)[xp.name], encoding="utf-8")
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    done = subprocess.run(
        [sys.executable, "-W", "error", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths, "PYTHONIOENCODING": "cp1252"},  # a pipe on Windows
        capture_output=True,
        encoding="cp1252",
        errors="replace",
        check=False,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_every_block_has_a_backend_that_runs_it(page):
    assert set(scripts(page)) <= set(BACKENDS)
    for script in scripts(page).values():
        compile(script, name(page), "exec")  # all that a GPU's block gets on a CPU


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_lead_somewhere(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for link in re.findall(r"\]\(([^)\s]+)", text):
        parts = urlsplit(link)
        if not parts.scheme:
            target = page.parent / unquote(parts.path) if parts.path else page
            assert target.exists(), link
            if parts.fragment and target.suffix == ".md":
                assert unquote(parts.fragment) in anchors(target), link
