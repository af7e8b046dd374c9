"""One suite for every backend: `--backend` chooses the library behind the `xp` fixture."""

import functools
import gc
import tempfile
from pathlib import Path

import cuda_simulator
import pytest
from backends import BACKENDS, load

# These import more than pytest, ml_dtypes and the backend.
_NOT_MINIMAL = ("test_*properties.py", "test_*pandas.py", "test_*scipy.py", "test_cupy_dask.py")
_NOT_MINIMAL += ("test_*gguf.py", "test_safetensors.py", "for_numpy/test_*")
# These import table and unit libraries, and run on NumPy alone.
_WITH_CONTAINERS = ("test_labels.py", "test_units.py")
# Its folders need downloads or minutes, so they run only when named on the command line.
_ON_REQUEST = Path(__file__).parent / "integration"
# Every test in these gets the mark "numerical".
_NUMERICAL = (
    "api/test_activations.py",
    "api/test_attention.py",
    "api/test_einlinear.py",
    "api/test_gradients.py",
    "api/test_indexed.py",
    "api/test_layer.py",
    "api/test_linear.py",
    "api/test_*_properties.py",
    "frozen/test_*.py",
    "inputs/test_dtypes.py",
    "inputs/test_indexed_pandas.py",
    "inputs/test_*operands.py",
    "storage/test_from_*.py",
    "storage/test_frozen_state_dicts.py",
    "storage/test_stored_layers.py",
    "for_torch/test_against_autograd.py",
    "kernel/test_kernel_paths.py",
)


def pytest_addoption(parser):
    parser.addoption("--backend", choices=list(BACKENDS), default="numpy")
    parser.addoption(
        "--containers",
        action="store_true",
        help="add the tests that need polars, pyarrow, xarray and the libraries of units",
    )
    parser.addoption(
        "--minimal",
        action="store_true",
        help="leave out the tests that need hypothesis, pandas, scipy, gguf or safetensors",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*backends): collect the test on these backends alone")
    name = config.getoption("--backend")
    try:
        if name == "cupy-simulated":
            cuda_simulator.start(_cache_folder(config, "cuda_simulator"))
        config.backend = load(name)
    except (ImportError, RuntimeError) as error:
        raise pytest.UsageError(f"--backend {name} cannot run here: {error}") from error
    if not config.getoption("--minimal"):
        _seed_hypothesis()


def _cache_folder(config, name):
    if hasattr(config, "cache"):
        return config.cache.mkdir(name)
    folder = tempfile.TemporaryDirectory()  # under -p no:cacheprovider
    config.add_cleanup(folder.cleanup)
    return folder.name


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
    if collection_path == _ON_REQUEST:
        named = (config.invocation_params.dir / arg.partition("::")[0] for arg in config.args)
        if not any(path.resolve().is_relative_to(collection_path.resolve()) for path in named):
            return True
    if config.getoption("--minimal") and any(map(collection_path.match, _NOT_MINIMAL)):
        return True
    if any(map(collection_path.match, _WITH_CONTAINERS)):
        return not config.getoption("--containers") or None
    return None


@functools.cache
def _is_numerical(path):
    return any(path.match(pattern) for pattern in _NUMERICAL)


def pytest_itemcollected(item):
    if _is_numerical(item.path):
        item.add_marker("numerical")


def pytest_collection_modifyitems(config, items):
    """A test runs where its `only` mark says; else on all backends with `xp`, on NumPy without.

    The simulator answers to both "cupy" and "cupy-simulated".
    """
    names = {config.backend.name, config.getoption("--backend")}

    def applies(item):
        if config.backend.simulated and item.get_closest_marker("hardware"):
            return False
        mark = item.get_closest_marker("only")
        if mark is not None:
            return not names.isdisjoint(mark.args)
        in_library_folder = item.path.is_relative_to(Path(__file__).parent / "libraries")
        return in_library_folder or "xp" in item.fixturenames or config.backend.name == "numpy"

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = [item for item in items if applies(item)]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk the modules of every library


@pytest.fixture(scope="session")
def xp(request):
    """The backend under test: see `backends.Library`."""
    return request.config.backend
