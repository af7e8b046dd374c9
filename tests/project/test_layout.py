"""The folders stay small enough to show the design. import-linter checks the imports."""

from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = (".py", ".c", ".h", ".cpp", ".hpp", ".cu")


def test_no_folder_has_over_twenty_source_files():
    counts = Counter(
        path.parent.relative_to(ROOT).as_posix()
        for top in ("src", "csrc", "tests", "benchmarks", "examples", "tools")
        for path in (ROOT / top).rglob("*")
        if path.suffix in SOURCES
    )
    assert counts["src/xplinear"]
    assert not {folder: count for folder, count in counts.items() if count > 20}
