"""Checks and benchmarks. Plain `nox` runs the quick ones, and `nox -t thorough` the rest of CI.

Sessions run side by side, and the longest come first in this file.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import nox

nox.needs_version = ">=2026.10.20"
nox.options.default_venv_backend = "virtualenv"
nox.options.allow_parallel = True
# With one more than the CPUs, the long sessions end at about the same time.
nox.options.parallel = (os.cpu_count() or 1) + 1

ROOT = Path(__file__).parent.resolve()
sys.path.append(str(ROOT))
from tools import building, foreign, targets  # noqa: E402 (nox leaves this folder off the path)

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]

TORCH, MYPY = "torch==2.13.0", "mypy==2.5.0"
PYTEST = ["pytest", "hypothesis", "ml_dtypes", "scipy", "pandas", "tabulate", "gguf", "safetensors"]
# Tables and quantities, which `pytest --containers` passes beside NumPy arrays.
CONTAINERS = ["polars", "pyarrow", "xarray", "pint", "astropy", "unyt", "quantities"]
# What tests/libraries/for_numpy needs, to run chat.py and lora.py on a made-up model.
CHAT = ["huggingface_hub", "jinja2", "tokenizers<1"]
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
MESON = ["meson", "ninja"]
WARNINGS_AS_ERRORS = "-Dwerror=true"


def _cuda_major() -> int | None:
    """The CUDA version of this machine's driver, or None without a GPU."""
    if shutil.which("nvidia-smi") is None:
        return None
    report = subprocess.run(["nvidia-smi"], capture_output=True, text=True, check=False).stdout
    found = re.search(r"CUDA (?:UMD )?Version: (\d+)", report)
    return int(found[1]) if found else None


CUDA = _cuda_major()
SIMULATED = "cupy-simulated"
# What each backend needs beyond the shared environments.
BACKENDS = {
    SIMULATED: ["dask[array]"],
    "jax": ["jax"],
    "torch": [],
    "dask": [*EXTRAS["dask"], "tqdm", "zarr"],
    "numpy": CONTAINERS + CHAT,
    "mlx": ["mlx[cpu]"],
    "strict": ["array-api-strict", "sparse"],
    "torch-cuda": [],
    "cupy": [f"cupy-cuda{CUDA}x[ctk]", "dask[array]"],
}
GPU_BACKENDS = ("torch-cuda", "cupy")
QUICK_BACKENDS = ["numpy", "torch", "strict"]
QUICK_BACKENDS += [SIMULATED] if sys.platform == "linux" else []
QUICK_BACKENDS += GPU_BACKENDS if CUDA else []

# Sessions whose environments others see, so that these packages are installed and compiled once.
BASE, WITH_TORCH = ("shared",), ("shared", "shared_torch")
THOROUGH: dict[str, Any] = {"tags": ["thorough"], "default": False}
NUMERICAL = "numerical and not large"

_NO_TESTS_COLLECTED = 5  # pytest's exit status
# Idle threads of OpenMP and OpenBLAS would spin on the core that the next session needs.
_NO_SPINNING = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}


def _on_each(*backends: str, **options: Callable[[str], Any]) -> Callable[[Any], None]:
    """Like `nox.parametrize`, but each option of the session is a function of the backend."""

    def register(function: Any) -> None:
        for backend in backends:

            def run(session: nox.Session, backend: str = backend) -> None:
                function(session, backend)

            run.__doc__ = function.__doc__
            chosen = {name: option(backend) for name, option in options.items()}
            nox.session(run, name=f"{function.__name__}({backend})", **chosen)

    return register


def _shared_by(backend: str) -> tuple[str, ...]:
    return WITH_TORCH if backend.startswith("torch") else BASE


def _site_packages(environment: Path) -> Path:
    return next(environment.glob("[Ll]ib/**/site-packages"))


def _install(session: nox.Session, *requirements: str | Path, over: tuple[str, ...] = ()) -> None:
    """Install what the shared environments that `over` names do not have."""
    # Most modules of the large libraries are never imported. The rest are compiled at their first
    # import and kept, even where the machine's default is not to.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    if over:
        ours = Path(session.virtualenv.location)
        folders = [str(_site_packages(ours.with_name(name))) for name in over]
        (_site_packages(ours) / "shared.pth").write_text("\n".join(folders), encoding="utf-8")
    if requirements:
        session.install("--no-compile", *map(str, requirements))


def _install_backend(session: nox.Session, backend: str, *requirements: str) -> None:
    if backend in GPU_BACKENDS and not CUDA:
        session.error(f"{backend} needs an NVIDIA GPU, and nvidia-smi finds none.")
    _install(session, *requirements, over=_shared_by(backend))
    if backend == SIMULATED:
        if sys.platform != "linux":
            session.error("The CUDA simulator needs Linux.")
        _install(session, "--no-deps", "--requirement=tests/cuda_simulator/requirements.txt")


def _install_on_another_python(session: nox.Session, *requirements: str) -> None:
    (wheel,) = (session.cache_dir / "wheel").glob("*.whl")
    # A stable-ABI wheel serves the Python that built it, and later ones.
    is_older = int(str(session.python).split(".")[1]) < sys.version_info.minor
    _install(session, ROOT if is_older else wheel, *requirements)


def _empty(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder.resolve()


def _output(session: nox.Session, *command: str) -> str:
    """Empty under --install-only."""
    return str(session.run(*command, silent=True, log=False, external=True) or "").strip()


def _pytest(
    session: nox.Session, *options: str, python: Sequence[str] = ("python",), **variables: str
) -> None:
    for name, value in variables.items():
        session.log(f"{name}={value}")
    # The caller's own selection may leave one of a session's runs without a test.
    codes = [0, _NO_TESTS_COLLECTED] if session.posargs else [0]
    command = [*python, "-m", "pytest", "-q", *options, *session.posargs]
    session.run(*command, env=_NO_SPINNING | variables, success_codes=codes, external=True)


def _kernels(session: nox.Session) -> list[str]:
    """The kernels that this CPU has, best first, but for those that only add integer tiles."""
    program = "from xplinear._kernel import native; print(*native.instruction_sets())"
    names = _output(session, "python", "-c", program).split()
    return [name for name in names if not name.endswith(("vnni", "dot"))]


def _run_native_test(session: nox.Session, folder: Path, cases: int, *options: str) -> None:
    """Build and run the kernel's own test program."""
    standalone = ["-Dpython_package=false", "-Dkernel=enabled"]
    session.run("meson", "setup", "--reconfigure", folder, *standalone, *options, silent=True)
    session.run("meson", "test", "-C", folder, "--verbose", f"--test-args={cases}")


def _build_folder(session: nox.Session) -> Path:
    return _empty(Path(session.create_tmp()) / "build")


@nox.session(default=False, reuse_venv=True)
def shared(session: nox.Session) -> None:
    """A wheel of the checkout, built with warnings as errors, and what every test run needs."""
    folder = _empty(session.cache_dir / "wheel")
    options = ["--no-deps", f"-Csetup-args={WARNINGS_AS_ERRORS}", f"--wheel-dir={folder}"]
    session.run_install("python", "-m", "pip", "wheel", *options, ".", silent=True)
    _install(session, "--force-reinstall", "--no-deps", *folder.glob("*.whl"))
    _install(session, *PROJECT["dependencies"], *PYTEST, "pytest-xdist")


@nox.session(default=False, reuse_venv=True)
def shared_torch(session: nox.Session) -> None:
    """torch, for the sessions that need it."""
    _install(session, TORCH)


@nox.session(**THOROUGH)
@nox.parametrize("part", ["address", "thread"], ids=["address", "thread"])
def sanitize(session: nox.Session, part: str) -> None:
    """The kernel under AddressSanitizer and UBSan, and its pool under ThreadSanitizer (GCC)."""
    session.env["UBSAN_OPTIONS"] = "halt_on_error=1:print_stacktrace=1"
    session.env["TSAN_OPTIONS"] = "halt_on_error=1"
    folder = _build_folder(session)
    if part == "thread":
        _install(session, *MESON)
        checked = ["-Db_sanitize=thread", "-Doptimization=1", WARNINGS_AS_ERRORS]
        _run_native_test(session, folder, 400, *checked)
        return
    # One build serves the package and the test program.
    _install(session, *MESON, "meson-python", *PYTEST)
    checked = ["-Db_sanitize=address,undefined", "-Doptimization=1", "-Db_ndebug=false"]
    checked += ["-Dcpp_args=-fno-sanitize-recover=all"]  # which also compiles sooner
    options = [f"-Cbuild-dir={folder}", *(f"-Csetup-args={option}" for option in checked)]
    _install(session, "--no-build-isolation", *options, ".")
    _run_native_test(session, folder, 2000)

    names = "libasan.so", "libstdc++.so"
    runtimes = [_output(session, "c++", f"-print-file-name={name}") for name in names]
    # Python itself leaks by design.
    settings = f"detect_leaks=0:suppressions='{ROOT / 'tests/kernel/address_sanitizer.supp'}'"
    session.env.update(LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS=settings)
    selection = ["tests/kernel", "tests/storage/test_damaged_states.py"]
    selection += ["-m", "not large and not measures_memory"]
    for kernel in _kernels(session):
        _pytest(session, *selection, XPLINEAR_KERNEL=kernel)
        selection += ["--ignore=tests/kernel/test_kernel_process.py"]  # all sets share the pool


@_on_each(
    *BACKENDS,
    requires=_shared_by,
    default=lambda backend: backend in QUICK_BACKENDS,
    tags=lambda backend: ["thorough"] if backend in ("jax", "dask", "mlx") else [],
    # A GPU is left to one process, since a test there watches whether a call waits for it.
    allow_parallel=lambda backend: backend not in GPU_BACKENDS,
)
def tests(session: nox.Session, backend: str) -> None:
    """The suite on one backend."""
    _install_backend(session, backend, *BACKENDS[backend])
    _pytest(session, f"--backend={backend}", *(["--containers"] if backend == "numpy" else []))


@nox.session(requires=WITH_TORCH, **THOROUGH)
def tracers(session: nox.Session) -> None:
    """Every function under torch.compile, torch.export, make_fx and both ONNX exporters."""
    _install(session, "onnx", "onnxruntime", "onnxscript", over=WITH_TORCH)
    _pytest(session, "--backend=torch", "tests/integration/tracers")


@nox.session(requires=WITH_TORCH, **THOROUGH)
def torch_models(session: nox.Session) -> None:
    """xplinear.torch under transformers, peft and sentence-transformers. Downloads two models."""
    users = "transformers", "accelerate", "peft", "sentence-transformers", "torchao"
    _install(session, *users, over=WITH_TORCH)
    _pytest(session, "tests/integration/torch_models")


@_on_each(
    SIMULATED,
    "torch",
    "numpy",
    requires=_shared_by,
    default=lambda _: False,
    tags=lambda backend: ["thorough"] if backend in QUICK_BACKENDS else [],
)
def portable(session: nox.Session, backend: str) -> None:
    """The numerical tests on the definitions, where the package has routes of its own."""
    _install_backend(session, backend, *(CHAT if backend == "numpy" else BACKENDS[backend]))
    selection = ["-m", f"{NUMERICAL} and not measures_memory", "--ignore=tests/kernel"]
    _pytest(session, f"--backend={backend}", *selection, XPLINEAR_PORTABLE="1")


@nox.session(requires=BASE, **THOROUGH)
def kernels(session: nox.Session) -> None:
    """The numerical tests on NumPy with each other kernel that this CPU has, and with none."""
    _install(session, *CHAT, over=BASE)
    for kernel in [*_kernels(session)[1:], "off"]:
        _pytest(session, "-m", NUMERICAL, XPLINEAR_KERNEL=kernel)


@nox.session(requires=["shared_torch"], **THOROUGH)
def package(session: nox.Session) -> None:
    """Use the last commit from its sdist's wheel, from a git URL, and without a compiler."""
    _install(session, "build", MYPY, "jax", over=("shared_torch",))
    folder = _empty(Path(session.create_tmp()) / "dist")
    options = [f"--outdir={folder}", f"-Csetup-args={WARNINGS_AS_ERRORS}"]
    if not _output(session, "python", "-m", "build", *options):
        return
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*-abi3-*.whl")
    no_compiler = {"CC": "no-such-compiler", "CXX": "no-such-compiler"}
    with session.chdir(folder):
        for source, variables, wanted in (
            (wheel, {}, "threads"),
            (f"git+{ROOT.as_uri()}", {}, "threads"),
            (sdist, no_compiler, "not built"),
        ):
            session.run("python", "-m", "pip", "uninstall", "--yes", "xplinear", silent=True)
            session.install("--no-cache-dir", "--no-compile", str(source), env=variables)
            print(report := _output(session, "python", "-m", "xplinear"))
            if wanted not in report:
                session.error(f"python -m xplinear should have said {wanted!r} of the kernel.")
            session.run("python", ROOT / "examples/quickstart.py")
        session.run("mypy", "--strict", "--config-file=", ROOT / "tests/typing/usage.py")


@nox.session
def typecheck(session: nox.Session) -> None:
    """mypy, strict, on the source."""
    _install(session, MYPY, *PROJECT["dependencies"])
    session.run("mypy", "src")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, import-linter on the package's layers, clang-format on all C and C++."""
    _install(session, "ruff==0.17.8", "clang-format==23.1.5", "import-linter==2.18")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "src"})
    folders = ("src", "csrc", "tests", "benchmarks", "tools")
    sources = [
        str(path)
        for folder in folders
        for path in Path(folder).rglob("*")
        if path.suffix in (".c", ".h", ".cpp", ".hpp", ".cu")
    ]
    session.run("clang-format", "--dry-run", "--Werror", *sources, log=False)


@nox.session(python=False, default=not CUDA)
def gpu_tests_left_out(session: nox.Session) -> None:
    """Says that plain nox ran no test on a GPU."""
    session.skip("no NVIDIA GPU was found, so tests(torch-cuda) and tests(cupy) were left out")


@nox.session(requires=BASE, default=False)
def ndonnx(session: nox.Session) -> None:
    """Models that are built with ndonnx and run with ONNX Runtime. Building them takes minutes."""
    _install(session, "ndonnx", "onnxruntime", "onnx-ir", over=BASE)
    _pytest(session, "--minimal", "tests/integration/onnx_models")


@nox.session(requires=WITH_TORCH, default=False)
def quantizers(session: nox.Session) -> None:
    """`from_checkpoint` on the output of the real tools. GPTQModel builds from its source."""
    imported = ["accelerate", "datasets", "defuser", "device-smi", "logbar", "pillow", "py-cpuinfo"]
    imported += ["pydantic", "pypcre", "threadpoolctl", "tokenicer", "torchao", "transformers"]
    _install(session, *imported, over=WITH_TORCH)
    # Their own requirements would replace torch.
    tools = "auto-gptq==0.7.1", "auto-round==0.16.1", "autoawq==0.2.7.post3", "gptqmodel==7.7.0"
    _install(session, "--no-deps", *tools)
    _pytest(session, "--minimal", "tests/integration/quantizers")


@_on_each(
    *(backend for backend in BACKENDS if backend not in ("mlx", SIMULATED)),
    requires=lambda _: WITH_TORCH,
    default=lambda _: False,
    allow_parallel=lambda _: False,
)
def bench(session: nox.Session, backend: str) -> None:
    """The benchmarks on one backend, beside its peers. Results go to results/."""
    _install_backend(session, backend)
    peers = ["jax", "onnx", "onnxruntime"] if backend == "numpy" else BACKENDS[backend]
    _install(session, *peers, "matplotlib", "tqdm", over=WITH_TORCH)
    session.run("python", "-m", "benchmarks", f"--backend={backend}", *session.posargs)


@_on_each(
    "transformers",
    SIMULATED,
    requires=lambda part: BASE if part == SIMULATED else WITH_TORCH,
    default=lambda _: False,
)
def models(session: nox.Session, part: str) -> None:
    """The examples on models from Hugging Face: against transformers, and on simulated CuPy."""
    # Two environments, because torch may bring other versions of the simulator's CUDA packages.
    if part == SIMULATED:
        _install_backend(session, SIMULATED, *EXTRAS["examples"])
        _pytest(
            session,
            f"--backend={SIMULATED}",
            "--minimal",
            "tests/integration/models/test_embed_on_cupy.py",
        )
    else:
        _install(session, *EXTRAS["examples"], "jax", "transformers", "onnx", over=WITH_TORCH)
        _pytest(session, "tests/integration/models")


@nox.session(
    name="models",
    requires=["models(transformers)", f"models({SIMULATED})"],
    python=False,
    default=False,
)
def both_models(session: nox.Session) -> None:
    """Both of the sessions above."""


@nox.session(default=False)
def neon(session: nox.Session) -> None:
    """The NEON kernel's test program, under qemu-user where this machine is not Arm."""
    _install(session, *MESON)
    if platform.machine() in ("aarch64", "arm64"):
        _run_native_test(session, _build_folder(session), 2000, WARNINGS_AS_ERRORS)
        return
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        session.error(
            "Install a cross compiler and qemu: apt install g++-aarch64-linux-gnu qemu-user"
        )
    options = [WARNINGS_AS_ERRORS, "--cross-file=tests/kernel/native/aarch64.ini"]
    _run_native_test(session, _build_folder(session), 1000, *options)


@nox.session(default=False)
@nox.parametrize("system", list(targets.TARGETS), ids=list(targets.TARGETS))
def wheels(session: nox.Session, system: str) -> None:
    """One system's wheel, in dist/. The one for this machine also runs the quickstart."""
    target = targets.TARGETS[system]
    targets.require(session, "micromamba")
    _install(session, *building.BUILDERS, *building.CHECKERS)
    wheel = building.build(session, target)
    if target is targets.LINUX:
        foreign.install(session, target, wheel).run_quickstart()


@nox.session(requires=[f"wheels({targets.WINDOWS.name})"], default=False)
def windows(session: nox.Session) -> None:
    """Under Wine: the Windows wheel's quickstart, the kernel's test program and NumPy's suite."""
    targets.require(session, "micromamba", "wine")
    _install(session, *MESON)
    wheel = building.built(targets.WINDOWS)
    # pip reads the conditions of requirements for Linux, and so would leave these out.
    users = *PYTEST, *CHAT, *CONTAINERS, "pytest-xdist", "colorama", "tzdata"
    python = foreign.install(session, targets.WINDOWS, wheel, *users)
    python.run_quickstart()
    options = building.cross_options(session, targets.WINDOWS)
    _run_native_test(session, _build_folder(session), 2000, *options)
    _pytest(session, "--containers", python=python.command)


@nox.session(requires=[f"wheels({targets.ARM_LINUX.name})"], default=False)
def aarch64(session: nox.Session) -> None:
    """Under qemu: the Arm Linux wheel's quickstart and NumPy's numerical tests."""
    targets.require(session, "micromamba", "qemu-aarch64")
    wheel = building.built(targets.ARM_LINUX)
    python = foreign.install(session, targets.ARM_LINUX, wheel, *PYTEST, *CHAT, "pytest-xdist")
    python.run_quickstart()
    _pytest(session, "-m", NUMERICAL, python=python.command)


@nox.session(python=PYTHONS[0], requires=BASE, default=False)
def lowest(session: nox.Session) -> None:
    """The NumPy, torch and Dask tests with the lowest declared version of each dependency."""
    declared = [*PROJECT["dependencies"], *EXTRAS["torch"], *EXTRAS["dask"]]
    lowest_versions = [requirement.replace(">=", "==") for requirement in declared]
    _install_on_another_python(session, *PYTEST, *CHAT, *lowest_versions, "tqdm", "zarr")
    for backend in ("numpy", "torch", "dask"):
        _pytest(session, f"--backend={backend}", "-m", "not large")


@nox.session(python=PYTHONS, requires=BASE, default=False)
def pythons(session: nox.Session) -> None:
    """The NumPy tests on each Python that this machine has, from one stable-ABI wheel."""
    _install_on_another_python(session, *PYTEST, *CHAT)
    _pytest(session, "-m", "not large")
