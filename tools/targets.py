"""The systems that get a wheel, and their compilers and Pythons."""

import contextlib
import platform
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import nox

PYTHON = "3.11"  # the oldest that the wheels serve
_ZIG = "0.17.1"
_HOW_TO_GET = {
    "micromamba": "see https://mamba.readthedocs.io/en/latest/installation",
    "ccache": "apt install ccache",
    "wine": "apt install --no-install-recommends wine wine64",
    "qemu-aarch64": "apt install qemu-user",
}


@dataclass(frozen=True)
class Target:
    name: str  # also that of its Meson cross file
    tag: str
    conda_platform: str
    gcc: str | None = None  # the version; the others are built with zig's Clang

    @property
    def cross_file(self) -> Path:
        return Path(__file__).parent / "cross" / f"{self.name}.ini"


LINUX = Target("linux-x86_64", "manylinux_2_28_x86_64", "linux-64", gcc="12")
ARM_LINUX = Target("linux-aarch64", "manylinux_2_28_aarch64", "linux-aarch64", gcc="14")
WINDOWS = Target("windows-x86_64", "win_amd64", "win-64")
MACOS = Target("macos-arm64", "macosx_11_0_arm64", "osx-arm64")
TARGETS = {target.name: target for target in (LINUX, ARM_LINUX, WINDOWS, MACOS)}


def require(session: nox.Session, *programs: str) -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        session.error("This session needs Linux on x86-64. Elsewhere, build with cibuildwheel.")
    missing = [f"{name} ({_HOW_TO_GET[name]})" for name in programs if not shutil.which(name)]
    if missing:
        session.error(f"Install {' and '.join(missing)}, and run this session again.")


def python_prefix(session: nox.Session, target: Target) -> Path:
    return _from_conda_forge(session, target.conda_platform, f"python={PYTHON}")


def compiler_folder(session: nox.Session, target: Target) -> Path:
    if target.gcc:
        require(session, "ccache")
        return gcc_prefix(session, target) / "bin"
    # All sessions share one copy, since zig builds its libraries again for each copy.
    folder = (session.cache_dir / f"zig-{_ZIG}").resolve()
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=session.cache_dir) as fetched:
            session.install(f"--target={fetched}", f"ziglang=={_ZIG}")
            with contextlib.suppress(OSError):  # a session beside this one was first
                Path(fetched, "ziglang").rename(folder)
    return folder


def gcc_prefix(session: nox.Session, target: Target) -> Path:
    system = target.conda_platform
    packages = f"gxx_impl_{system}={target.gcc}", f"sysroot_{system}=2.28"
    return _from_conda_forge(session, LINUX.conda_platform, *packages)


def _from_conda_forge(session: nox.Session, conda_platform: str, *packages: str) -> Path:
    name = "-".join([conda_platform, *packages]).replace("=", "-")
    prefix = (session.cache_dir / "conda" / name).resolve()
    if not (complete := prefix / "complete").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        options = ["--yes", "--override-channels", "--channel=conda-forge", f"--prefix={prefix}"]
        session.run(
            *("micromamba", "create", *options, f"--platform={conda_platform}", *packages),
            # It would put pip in `lib`, beside Windows' `Lib`.
            env={"MAMBA_ADD_PIP_AS_PYTHON_DEPENDENCY": "false"},
            external=True,
            silent=True,
        )
        complete.touch()
    return prefix
