"""A target's own Python with its wheel, run on Linux: under Wine, under qemu, or as it is."""

import shlex
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import nox

from .targets import ARM_LINUX, PYTHON, WINDOWS, Target, compiler_folder, gcc_prefix, python_prefix

_QUICKSTART = Path(__file__).parents[1] / "examples/quickstart.py"


@dataclass(frozen=True)
class Python:
    session: nox.Session
    command: tuple[str, ...]

    def output(self, *arguments: str | Path) -> str:
        return str(self.session.run(*self.command, *arguments, external=True, silent=True))

    def run_quickstart(self) -> None:
        """Outside the checkout. It fails unless the kernel made the products."""
        with tempfile.TemporaryDirectory() as folder, self.session.chdir(folder):
            print(self.output("-m", "xplinear"))
            print(printed := self.output(_QUICKSTART))
        if printed.split()[-1] != "kernel":
            self.session.error("The quickstart should have run on the kernel.")


def install(session: nox.Session, target: Target, wheel: Path, *requirements: str) -> Python:
    """The target's Python, with no packages but these and what they need."""
    prefix = python_prefix(session, target)
    packages = prefix / ("Lib" if target is WINDOWS else f"lib/python{PYTHON}") / "site-packages"
    shutil.rmtree(packages)
    # pip takes each name for itself, and many wheels for Linux have older ones.
    older = (f"2_{minor}" for minor in range(17, 28))
    tags = {target.tag, *(target.tag.replace("2_28", version) for version in older)}
    tags.add(target.tag.replace("_2_28", "2014"))
    options = [f"--target={packages}", f"--python-version={PYTHON}", "--only-binary=:all:"]
    options += [f"--platform={tag}" for tag in sorted(tags)]
    session.install(*options, "pip", str(wheel), *requirements)
    if target is WINDOWS:
        _give_wine_random_numbers(session, prefix)
    python = Python(session, _command(session, target, prefix))
    # Now as a user would, which also tries the wheel's tags.
    python.output("-m", "pip", "install", "--no-index", "--no-deps", "--force-reinstall", wheel)
    return python


def _give_wine_random_numbers(session: nox.Session, prefix: Path) -> None:
    zig = compiler_folder(session, WINDOWS) / "zig"
    options = "-target", "x86_64-windows-gnu", "-O3", "-s", "-shared", "-ladvapi32"
    source = Path(__file__).with_name("random_for_wine.cpp")
    with session.chdir(prefix):
        session.run(zig, "c++", source, *options, "-o", "bcryptprimitives.dll", external=True)


def _command(session: nox.Session, target: Target, prefix: Path) -> tuple[str, ...]:
    if target is WINDOWS:
        # NumPy needs Microsoft's C library, which comes with this Python, in place of Wine's.
        session.env.update(WINEDLLOVERRIDES="ucrtbase=n,b", WINEDEBUG="-all")
        session.env["WINEPREFIX"] = str((session.cache_dir / "wine").resolve())
        # This Python cannot start where a standard stream is a Linux file, as nox's log is.
        piped = 'wine "$0" "$@" </dev/null 2>&1 | cat'
        return "bash", "-o", "pipefail", "-c", piped, str(prefix / "python.exe")
    program = prefix / f"bin/python{PYTHON}"
    if target is not ARM_LINUX:
        return (str(program),)
    glibc = gcc_prefix(session, target) / "aarch64-conda-linux-gnu/sysroot"
    # On a CPU with SVE, which qemu would choose, NumPy is many times slower.
    qemu = shlex.join(["qemu-aarch64", "-cpu", "neoverse-n1", "-L", str(glibc)])
    # Python takes the script for itself, so that it can start more Pythons.
    script = program.with_name("python-in-qemu")
    script.write_text(f'#!/bin/sh\nexec {qemu} -0 "$0" {shlex.quote(str(program))} "$@"\n')
    script.chmod(0o755)
    return (str(script),)
