"""Checks and benchmarks. Plain `nox` runs those that every change must pass."""

import platform
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nox

ROOT = Path(__file__).parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]

TORCH = "torch==2.13.0"
PYTEST = ["pytest", "hypothesis", "ml_dtypes", "scipy", "pandas", "tabulate", "gguf", "safetensors"]
# Tables and quantities, which `pytest --containers` passes beside NumPy arrays.
CONTAINERS = ["polars", "pyarrow", "xarray", "pint", "astropy", "unyt", "quantities"]
# What tests/for_numpy needs, to run chat.py and lora.py on a made-up model.
CHAT = ["huggingface_hub", "jinja2", "tokenizers<1"]
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
MESON = ["meson", "ninja"]


def _cuda_major() -> int | None:
    """The CUDA version of this machine's driver, or None without a GPU."""
    if shutil.which("nvidia-smi") is None:
        return None
    report = subprocess.run(["nvidia-smi"], capture_output=True, text=True, check=False).stdout
    found = re.search(r"CUDA (?:UMD )?Version: (\d+)", report)
    return int(found[1]) if found else None


CUDA = _cuda_major()
CPU_BACKENDS = {
    "numpy": [],
    "torch": [TORCH],
    "jax": ["jax"],
    "dask": [*EXTRAS["dask"], "tqdm", "zarr"],
    "mlx": ["mlx[cpu]"],
    "strict": ["array-api-strict", "sparse"],
}
GPU_BACKENDS = {"torch-cuda": [TORCH], "cupy": [f"cupy-cuda{CUDA}x[ctk]"]}
BACKENDS = CPU_BACKENDS | GPU_BACKENDS
SIMULATED = "cupy-simulated"
# Where the package has routes of its own, so that only XPLINEAR_PORTABLE reaches the definition.
REPEATED_AS_PORTABLE = ("numpy", "torch", SIMULATED)
# Where some tests can have no other beside them.
WITH_SOLITARY_TESTS = ("numpy", "dask")
SOLITARY = "alone or large"

nox.options.default_venv_backend = "virtualenv"
nox.options.sessions = [
    "lint",
    "typecheck",
    *(f"tests({backend})" for backend in (BACKENDS if CUDA else CPU_BACKENDS)),
    *([f"tests({SIMULATED})"] if sys.platform == "linux" else []),
    *([] if CUDA else ["gpu_tests_left_out"]),
]

_NO_TESTS_COLLECTED = 5  # pytest's exit status
_wheels_by_minor_version: dict[int, Path] = {}


def _for_each(parameter: str, *values: str) -> Callable[[Any], Any]:
    return nox.parametrize(parameter, values, ids=values)


def _install(session: nox.Session, *requirements: str | Path) -> None:
    # Most modules of the large libraries are never imported. The rest are compiled at their first
    # import and kept, even where the machine's default is not to.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.install("--no-compile", *map(str, requirements))


def _install_simulator(session: nox.Session) -> None:
    if sys.platform != "linux":
        session.error("The CUDA simulator needs Linux.")
    _install(session, "--no-deps", "--requirement=tests/cuda_simulator/requirements.txt")


def _install_xplinear(session: nox.Session, *requirements: str) -> None:
    """Install a wheel of the checkout. It is built once a run, with warnings as errors."""
    minor = int(_output(session, "import sys; print(sys.version_info.minor)"))
    # A stable-ABI wheel serves the Python that built it, and later ones.
    if not any(built <= minor for built in _wheels_by_minor_version):
        folder = _empty(session.cache_dir / f"wheel-3.{minor}")
        options = ["--no-deps", "-Csetup-args=-Dwerror=true", f"--wheel-dir={folder}"]
        session.run("python", "-m", "pip", "wheel", *options, ".", silent=True)
        (_wheels_by_minor_version[minor],) = folder.glob("*.whl")
    wheel = _wheels_by_minor_version[min(_wheels_by_minor_version)]
    _install(session, "--force-reinstall", "--no-deps", wheel)
    _install(session, *PROJECT["dependencies"], *requirements)


def _empty(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder.resolve()


def _output(session: nox.Session, program: str) -> str:
    return str(session.run("python", "-c", program, silent=True, log=False))


def _kernels(session: nox.Session) -> list[str]:
    """The kernels that this CPU has, best first, but for those that only add integer tiles."""
    program = "from xplinear._kernel import native; print(*native.instruction_sets())"
    return [
        name for name in _output(session, program).split() if not name.endswith(("vnni", "dot"))
    ]


def _require_device(session: nox.Session, backend: str) -> None:
    if backend in GPU_BACKENDS and not CUDA:
        session.error(f"{backend} needs an NVIDIA GPU, and nvidia-smi finds none.")


def _run_native_test(session: nox.Session, name: str, cases: int, *options: str) -> None:
    """Build and run the kernel's own test program."""
    folder = str(_empty(Path(session.create_tmp()) / name))
    standalone = ["-Dpython_package=false", "-Dkernel=enabled", "-Dwerror=true"]
    session.run("meson", "setup", folder, *standalone, *options, silent=True)
    session.run("meson", "test", "-C", folder, "--verbose", f"--test-args={cases}")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, import-linter on the package's layers, clang-format on all C and C++."""
    _install(session, "ruff==0.17.8", "clang-format==23.1.5", "import-linter==2.18")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "src"})
    folders = ("src", "csrc", "tests", "benchmarks")
    sources = [
        str(path)
        for folder in folders
        for path in Path(folder).rglob("*")
        if path.suffix in (".c", ".h", ".cpp", ".hpp", ".cu")
    ]
    session.run("clang-format", "--dry-run", "--Werror", *sources, log=False)


@nox.session
def typecheck(session: nox.Session) -> None:
    """mypy, strict, on the source."""
    _install(session, "mypy==2.5.0", *PROJECT["dependencies"])
    session.run("mypy", "src")


@nox.session
@_for_each("backend", *BACKENDS, SIMULATED)
def tests(session: nox.Session, backend: str) -> None:
    """The suite on one backend; then its numerical tests on each other way to compute."""
    _require_device(session, backend)
    beside = {"numpy": CONTAINERS + CHAT, "cupy": ["dask[array]"], SIMULATED: ["dask[array]"]}
    libraries = [*BACKENDS.get(backend, []), *beside.get(backend, [])]
    _install_xplinear(session, *PYTEST, "pytest-xdist", *libraries)
    if backend == SIMULATED:
        _install_simulator(session)
    # A GPU is left to one process, since a test there watches whether a call waits for it.
    in_parallel = [] if backend in GPU_BACKENDS else ["--numprocesses=2", "--dist=worksteal"]

    def run(marks: str, *options: str, **variables: str) -> None:
        for name, value in variables.items():
            session.log(f"{name}={value}")
        command = ["pytest", "-q", f"--backend={backend}", "-m", marks, *options, *session.posargs]
        # The caller's own selection may leave one of these runs without a test.
        codes = [0, _NO_TESTS_COLLECTED] if session.posargs else [0]
        session.run(*command, env=variables, success_codes=codes)

    if backend in WITH_SOLITARY_TESTS:
        run(f"not ({SOLITARY})", *in_parallel, *(["--containers"] if backend == "numpy" else []))
        run(SOLITARY)
    else:
        run("", *in_parallel)
    numerical = "numerical and not large"
    if backend == "numpy":
        for kernel in [*_kernels(session)[1:], "off"]:
            run(numerical, *in_parallel, XPLINEAR_KERNEL=kernel)
    if backend in REPEATED_AS_PORTABLE:
        values_alone = f"{numerical} and not measures_memory"
        run(values_alone, *in_parallel, "--ignore=tests/kernel", XPLINEAR_PORTABLE="1")


@nox.session(python=False)
def gpu_tests_left_out(session: nox.Session) -> None:
    """Says that plain nox ran no test on a GPU."""
    session.skip("no NVIDIA GPU was found, so tests(torch-cuda) and tests(cupy) were left out")


@nox.session
def ndonnx(session: nox.Session) -> None:
    """Models that are built with ndonnx and run with ONNX Runtime. Building them takes minutes."""
    _install_xplinear(session, "pytest", "ml_dtypes", "ndonnx", "onnxruntime")
    session.run("pytest", "-q", "--minimal", "tests/onnx_models", *session.posargs)


@nox.session
@_for_each("backend", *(backend for backend in BACKENDS if backend != "mlx"))
def bench(session: nox.Session, backend: str) -> None:
    """The benchmarks on one backend, beside its peers. Results go to results/."""
    _require_device(session, backend)
    peers = {"numpy": [TORCH, "jax", "onnx", "onnxruntime"], "cupy": [TORCH]}.get(backend, [])
    tools = ["matplotlib", "ml_dtypes", "tabulate", "tqdm"]
    _install_xplinear(session, *BACKENDS[backend], *peers, *tools)
    session.run("python", "-m", "benchmarks", f"--backend={backend}", *session.posargs)


@nox.session
@_for_each("part", "transformers", SIMULATED)
def models(session: nox.Session, part: str) -> None:
    """The examples on models from Hugging Face: against transformers, and on simulated CuPy."""
    # Two environments, because torch may bring other versions of the simulator's CUDA packages.
    if part == SIMULATED:
        _install_xplinear(session, "pytest", *EXTRAS["examples"])
        _install_simulator(session)
        selection = [f"--backend={SIMULATED}", "--minimal", "tests/models/test_embed_on_cupy.py"]
    else:
        peers = TORCH, "jax", "transformers", "onnx"
        _install_xplinear(session, *PYTEST, *EXTRAS["examples"], *peers)
        selection = ["tests/models"]
    session.run("pytest", "-q", *selection, *session.posargs)


@nox.session
def torch_models(session: nox.Session) -> None:
    """xplinear.torch under transformers, peft and sentence-transformers. Downloads two models."""
    users = "transformers", "peft", "sentence-transformers"
    _install_xplinear(session, *PYTEST, "pytest-xdist", TORCH, *users)
    session.run("pytest", "-q", "--numprocesses=2", "tests/torch_models", *session.posargs)


@nox.session
def tracers(session: nox.Session) -> None:
    """Every function under torch.compile, torch.export, make_fx and both ONNX exporters."""
    _install_xplinear(session, *PYTEST, "pytest-xdist", TORCH, "onnx", "onnxruntime", "onnxscript")
    selection = ["--backend=torch", "--numprocesses=2", "tests/tracers"]
    session.run("pytest", "-q", *selection, *session.posargs)


@nox.session
def sanitize(session: nox.Session) -> None:
    """The kernel under AddressSanitizer and UBSan, and its pool under ThreadSanitizer (GCC)."""
    _install(session, *MESON, *PYTEST)
    session.env["UBSAN_OPTIONS"] = "halt_on_error=1:print_stacktrace=1"
    session.env["TSAN_OPTIONS"] = "halt_on_error=1"
    _run_native_test(session, "thread", 400, "-Db_sanitize=thread", "-Doptimization=1")
    checked = ["-Db_sanitize=address,undefined", "-Doptimization=1"]
    _run_native_test(session, "address", 2000, *checked)

    _install(session, *(f"-Csetup-args={option}" for option in checked), ".")
    runtimes = [
        str(session.run("c++", f"-print-file-name={name}", external=True, silent=True)).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Python itself leaks by design.
    session.env.update(LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")
    selection = [
        "tests/kernel",
        "tests/test_damaged_states.py",
        "-m",
        "not large and not measures_memory",
    ]
    for kernel in _kernels(session):
        session.run("pytest", "-q", *selection, env={"XPLINEAR_KERNEL": kernel})


@nox.session
def neon(session: nox.Session) -> None:
    """The NEON kernel's test program, under qemu-user where this machine is not Arm."""
    _install(session, *MESON)
    if platform.machine() in ("aarch64", "arm64"):
        _run_native_test(session, "neon", 2000)
        return
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        session.error(
            "Install a cross compiler and qemu: apt install g++-aarch64-linux-gnu qemu-user"
        )
    _run_native_test(session, "neon", 1000, "--cross-file=tests/kernel/aarch64.ini")


@nox.session
def package(session: nox.Session) -> None:
    """Build the sdist of the last commit, and use wheels of it with and without a compiler."""
    _install(session, "build", "mypy==2.5.0", TORCH, "jax")
    folder = _empty(Path(session.create_tmp()) / "dist")
    session.run("python", "-m", "build", f"--outdir={folder}", silent=True)
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*-abi3-*.whl")
    no_compiler = {"CC": "no-such-compiler", "CXX": "no-such-compiler"}
    with session.chdir(folder):
        for source, variables, wanted in (
            (wheel, {}, "threads"),
            (sdist, no_compiler, "not built"),
        ):
            session.run("python", "-m", "pip", "uninstall", "--yes", "xplinear", silent=True)
            session.install("--no-cache-dir", str(source), env=variables)
            report = str(session.run("python", "-m", "xplinear", silent=True))
            print(report)
            if wanted not in report:
                session.error(f"python -m xplinear should have said {wanted!r} of the kernel.")
            session.run("python", str(ROOT / "examples/quickstart.py"))
        session.run("mypy", "--strict", "--config-file=", str(ROOT / "tests/typing/usage.py"))


@nox.session(python=PYTHONS[0])
def lowest(session: nox.Session) -> None:
    """The NumPy, torch and Dask tests with the lowest declared version of each dependency."""
    declared = [*PROJECT["dependencies"], *EXTRAS["torch"], *EXTRAS["dask"]]
    lowest_versions = [requirement.replace(">=", "==") for requirement in declared]
    _install_xplinear(session, *PYTEST, *CHAT, *lowest_versions, "tqdm", "zarr")
    for backend in ("numpy", "torch", "dask"):
        session.run("pytest", "-q", f"--backend={backend}", "-m", "not large", *session.posargs)


@nox.session(python=PYTHONS)
def pythons(session: nox.Session) -> None:
    """The NumPy tests on each Python that this machine has, all from one stable-ABI wheel."""
    _install_xplinear(session, *PYTEST, *CHAT)
    session.run("pytest", "-q", "-m", "not large", *session.posargs)
