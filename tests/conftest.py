"""One suite for every backend: `--backend` chooses the library behind the `xp` fixture."""

from pathlib import Path

import pytest
from backends import BACKENDS, load

# These import more than pytest, ml_dtypes and the backend.
_NOT_MINIMAL = ("test_*properties.py", "test_*pandas.py", "test_*scipy.py")
# These need downloads or a CUDA compiler, so they run only when named on the command line.
_ON_REQUEST = ("models", "cuda_compile")


def pytest_addoption(parser):
    parser.addoption("--backend", choices=list(BACKENDS), default="numpy")
    parser.addoption(
        "--minimal",
        action="store_true",
        help="leave out the tests that need hypothesis, pandas or scipy",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*backends): collect the test on these backends alone")
    name = config.getoption("--backend")
    try:
        config.backend = load(name)
    except (ImportError, RuntimeError) as error:
        raise pytest.UsageError(f"--backend {name} cannot run here: {error}") from error
    if not config.getoption("--minimal"):
        _seed_hypothesis()


def _seed_hypothesis():
    try:
        from hypothesis import HealthCheck, settings
    except ImportError as error:
        raise pytest.UsageError("hypothesis is missing: install it, or pass --minimal") from error
    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """A folder named `for_torch` or `for_cupy` holds tests that import that library."""
    if collection_path.is_dir() and collection_path.name.startswith("for_"):
        return collection_path.name != f"for_{config.backend.library}" or None
    if collection_path.parent == Path(__file__).parent and collection_path.name in _ON_REQUEST:
        named = (config.invocation_params.dir / arg.partition("::")[0] for arg in config.args)
        if not any(path.resolve().is_relative_to(collection_path.resolve()) for path in named):
            return True
    if config.getoption("--minimal") and any(map(collection_path.match, _NOT_MINIMAL)):
        return True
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
