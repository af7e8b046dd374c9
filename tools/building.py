"""Builds a target's wheel on Linux, and checks it."""

import os
import shutil
import tempfile
from pathlib import Path

import nox

from .targets import MACOS, PYTHON, WINDOWS, Target, compiler_folder, python_prefix

BUILDERS = ["build", "meson", "meson-python", "ninja", "wheel"]
CHECKERS = ["abi3audit", "auditwheel", "delvewheel", "patchelf", "twine"]
DIST = Path(__file__).parents[1] / "dist"
_MOST_BYTES = 3_000_000


def cross_options(session: nox.Session, target: Target) -> list[str]:
    """For `meson setup`. It also puts the target's compiler on the session's path."""
    folders = str(compiler_folder(session, target)), os.environ["PATH"]
    session.env["PATH"] = os.pathsep.join(folders)
    where = Path(session.create_tmp(), f"{target.name}-python.ini").resolve()
    prefix = python_prefix(session, target)
    where.write_text(f"[properties]\npython_prefix = '{prefix}'\n", encoding="utf-8")
    return [f"--cross-file={target.cross_file}", f"--cross-file={where}", "-Dwerror=true"]


def build(session: nox.Session, target: Target) -> Path:
    """A checked wheel in dist/, in place of the target's earlier ones."""
    options = [*cross_options(session, target), "-Dkernel=enabled"]
    with tempfile.TemporaryDirectory() as folder:
        command = "python", "-m", "build", "--wheel", "--no-isolation", f"--outdir={folder}"
        session.run(*command, *(f"-Csetup-args={option}" for option in options), silent=True)
        # meson-python names a wheel after the Python that runs it.
        tags = f"--python-tag=cp{PYTHON.replace('.', '')}", f"--platform-tag={target.tag}"
        session.run("wheel", "tags", "--remove", *tags, *Path(folder).iterdir(), silent=True)
        wheel = _repaired(session, target, *Path(folder).iterdir())
        session.run("twine", "check", "--strict", wheel)
        session.run("abi3audit", "--strict", "--summary", wheel)
        if wheel.stat().st_size > _MOST_BYTES:
            session.error(f"{wheel.name} has {wheel.stat().st_size} bytes, over {_MOST_BYTES}.")
        DIST.mkdir(exist_ok=True)
        for earlier in DIST.glob(f"*{target.tag}*.whl"):
            earlier.unlink()
        return Path(shutil.move(wheel, DIST))


def built(target: Target) -> Path:
    (wheel,) = DIST.glob(f"*{target.tag}*.whl")
    return wheel


def _repaired(session: nox.Session, target: Target, wheel: Path) -> Path:
    """With any library that it needs, and on Linux with the oldest glibc's tag that serves."""
    if target is MACOS:  # whose tool, delocate, runs only on a Mac
        return wheel
    folder = wheel.parent / "repaired"
    tool = "delvewheel" if target is WINDOWS else "auditwheel"
    session.run(tool, "repair", f"--wheel-dir={folder}", wheel)
    (repaired,) = folder.iterdir()
    if target.tag not in repaired.name:
        session.error(f"{repaired.name} needs more of its system than {target.tag} promises.")
    return repaired
