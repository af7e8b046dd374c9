"""One suite for every backend: `--backend` chooses the library behind the `xp` fixture."""

import pytest
from backends import BACKENDS, load
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--backend", choices=list(BACKENDS), default="numpy")


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*backends): collect the test on these backends alone")
    name = config.getoption("--backend")
    try:
        config.backend = load(name)
    except (ImportError, RuntimeError) as error:
        raise pytest.UsageError(f"--backend {name} cannot run here: {error}") from error


def pytest_ignore_collect(collection_path, config):
    """A folder named `for_torch` or `for_cupy` holds tests that import that library."""
    if collection_path.is_dir() and collection_path.name.startswith("for_"):
        return collection_path.name != f"for_{config.backend.library}" or None
    return None


def pytest_collection_modifyitems(config, items):
    """A test runs where its `only` mark says; else on all backends with `xp`, on NumPy without."""

    def applies(item):
        mark = item.get_closest_marker("only")
        if mark is not None:
            return config.backend.name in mark.args
        in_library_folder = item.path.parent.name.startswith("for_")
        return in_library_folder or "xp" in item.fixturenames or config.backend.name == "numpy"

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = [item for item in items if applies(item)]


@pytest.fixture(scope="session")
def xp(request):
    """The backend under test: see `backends.Library`."""
    return request.config.backend
