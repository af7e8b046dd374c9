"""The C++ includes point one way."""

import graphlib
import re
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "csrc"
LAYERS = ["python", "ops", "tiles", "formats", "isa", "runtime"]


def test_includes_point_downward_and_form_no_circle():
    includes = {
        path.relative_to(SOURCES).as_posix(): re.findall(
            r'#include "(.+)"', path.read_text(encoding="utf-8")
        )
        for path in SOURCES.rglob("*.?pp")
    }
    layer = {name: LAYERS.index(name.partition("/")[0]) for name in includes}
    assert set(layer.values()) == set(range(len(LAYERS)))
    assert not [(a, b) for a in includes for b in includes[a] if layer[b] < layer[a]]
    assert set(graphlib.TopologicalSorter(includes).static_order()) == set(includes)
