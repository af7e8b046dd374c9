"""The C++ includes point one way, and only one folder knows the system."""

import graphlib
import re
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "csrc"
LAYERS = ["python", "ops", "tiles", "formats", "isa", "runtime", "platform"]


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


def test_only_the_platform_folder_knows_the_system():
    # The C++ library's headers have no suffix.
    system_header = r"#include <(?!Python|immintrin|arm_neon)\S+\.h>"
    known = re.compile(rf"{system_header}|__linux__|__APPLE__|_WIN32|aligned_alloc|_cpu_supports")
    sources = SOURCES.rglob("*.?pp")
    folders = {path.parent for path in sources if known.search(path.read_text(encoding="utf-8"))}
    assert folders == {SOURCES / "platform"}
