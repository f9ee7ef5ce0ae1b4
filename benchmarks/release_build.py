"""Installs the last release, from this repository's history, in an environment of its own."""

import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from benchmarks.workspace import directory, run, say

COMMIT = "49360d1"
_VLLM = "vllm==0.35.0"  # The newest that it supports.


def python() -> str:
    """The environment sees this one's packages, so only those that differ are installed."""
    home = directory() / f"release-{COMMIT}"
    interpreter, finished = home / "bin" / "python", home / "finished"
    if not finished.exists():
        say(f"Installing the release in {home}: about 4 minutes on two cores, once")
        run(sys.executable, "-m", "venv", home)
        packages = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
        (packages / "shared.pth").write_text(sysconfig.get_path("purelib") + "\n")
        with tempfile.TemporaryDirectory(dir=directory()) as scratch:
            archive, source = Path(scratch, "release.tar"), Path(scratch, "source")
            run("git", "-C", Path(__file__).parents[1], "archive", "--output", archive, COMMIT)
            with tarfile.open(archive) as files:
                files.extractall(source, filter="data")
            run(interpreter, "-m", "pip", "install", _VLLM, source)
        finished.touch()
    return str(interpreter)
