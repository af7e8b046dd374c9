"""`python -m xplinear`, and what importing the package does."""

import os
import shutil
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

import xplinear
from xplinear import __main__ as command
from xplinear import _kernel


def python(*arguments, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )


def run(monkeypatch, capsys, backends):
    """The exit status and lines of the command, limited to `backends`."""
    monkeypatch.setattr(sys, "argv", ["xplinear"])
    monkeypatch.setattr(command, "_BACKENDS", backends)
    return command.main(), capsys.readouterr().out.splitlines()


def test_the_self_check_passes(xp, monkeypatch, capsys):
    status, (version, kernel, *cpu, backend) = run(
        monkeypatch, capsys, {xp.name: command._BACKENDS[xp.name]}
    )
    assert status == 0
    assert version == f"xplinear {xplinear.__version__}"
    assert kernel.startswith(
        f"kernel: {_kernel.ISA}, threads: " if _kernel.ISA else "kernel: absent"
    )
    assert cpu == ([f"cpu: {_kernel.MACHINE}"] if _kernel.ISA else [])
    module = sys.modules["mlx.core" if xp.library == "mlx" else xp.library]
    assert backend.startswith(f"{xp.name}: {module.__version__}, self-check ok")


def test_a_wrong_result_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(
        command, "linear", lambda *operands, **options: -xplinear.linear(*operands, **options)
    )
    numpy = command._BACKENDS["numpy"]
    status, lines = run(monkeypatch, capsys, {"numpy": numpy, "absent": ("no_such_library", None)})
    assert status == 1
    assert lines[-2].startswith("numpy: self-check FAILED")
    assert lines[-1] == "absent: not installed"


@pytest.mark.parametrize(
    ("system", "advice"),
    [("win32", "set CXX to clang++"), ("darwin", "xcode-select"), ("linux", "GCC 11")],
)
def test_a_kernel_that_was_not_built_says_how_to_get_it(monkeypatch, system, advice):
    with monkeypatch.context() as patch:
        patch.delenv("XPLINEAR_KERNEL", raising=False)
        patch.setitem(sys.modules, "xplinear._kernel._xplinear_kernel", None)
        patch.setattr(_kernel, "__file__", __file__)  # a folder without the kernel
        patch.setattr(sys, "platform", system)
        module, isa, absence = _kernel._load()
    assert (module, isa) == (None, None)
    assert absence.startswith("the kernel was not built")
    assert advice in absence


@pytest.mark.parametrize("suffix", [EXTENSION_SUFFIXES[-1], ".another-system.so"])
def test_a_built_kernel_that_cannot_load_fails_the_command(tmp_path, suffix):
    package = tmp_path / "xplinear"
    ignore = shutil.ignore_patterns("_xplinear_kernel.*", "__pycache__")
    shutil.copytree(Path(xplinear.__file__).parent, package, ignore=ignore)
    (package / "_kernel" / f"_xplinear_kernel{suffix}").write_bytes(b"damaged")
    program = "from xplinear import __main__ as m; m._BACKENDS.clear(); raise SystemExit(m.main())"
    finished = python("-c", program, PYTHONPATH=str(tmp_path), XPLINEAR_KERNEL="")
    assert "the kernel failed to load" in finished.stdout
    assert finished.returncode == 1


def test_the_command_reports_every_backend_and_why_the_kernel_is_absent():
    finished = python("-m", "xplinear", XPLINEAR_KERNEL="off")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    report = dict(line.split(": ", 1) for line in finished.stdout.splitlines()[1:])
    assert list(report) == [
        "kernel",
        "numpy",
        "torch",
        "torch-cuda",
        "cupy",
        "jax",
        "dask",
        "mlx",
        "strict",
    ]
    assert "XPLINEAR_KERNEL=off" in report["kernel"]
    assert "self-check ok" in report["numpy"]


def test_an_unknown_kernel_fails_the_command():
    finished = python("-m", "xplinear", XPLINEAR_KERNEL="sse2")
    assert finished.returncode != 0
    assert "off, avx2, avx512, avx512vnni, avxvnni, neon, neondot" in finished.stderr


@pytest.mark.only("numpy", "torch", "cupy", "jax", "dask", "strict")
def test_importing_and_calling_loads_no_other_array_library():
    script = "import sys, xplinear; xplinear.linear([[1.0]], [[2.0]]); print(*sys.modules)"
    loaded = set(python("-c", script).stdout.split())
    assert "xplinear" in loaded
    libraries = {"torch", "jax", "cupy", "dask", "scipy", "pandas", "sparse", "ml_dtypes"}
    assert not loaded & {*libraries, "array_api_strict", "mlx", "polars", "pyarrow", "xarray"}
